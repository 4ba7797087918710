"""Replaces the signing and wrapping keys while proxies run, once each of them has the new ones."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.gateway.orphans import living_writers
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.checkpoint import VerifierKey
from mcp_audit_proxy.ledger.folder import Folder, NotRecovered
from mcp_audit_proxy.ledger.keys import add_keys
from mcp_audit_proxy.ledger.namespaces import load_system
from mcp_audit_proxy.ledger.succession import hand_over

# A proxy looks at its keys every second, and says so at once when they have changed.
_WAIT_SECONDS = 4


async def prepare_rotation(folder: Folder) -> VerifierKey:
    """Add the next keys to the folder, unless they are there."""
    if await folder.awaits_recovery():
        raise NotRecovered
    keys = folder.keys
    head = await proofs.sound_checkpoint(folder.database, keys, folder.outside)
    if not keys.age(head) or keys.verifiers[-1].origin != head.key.origin:
        add_keys(keys.folder, head.key.origin)
        keys.reload()
    return keys.verifiers[-1]


async def rotate(folder: Folder, actor: Mapping[str, Any], *, force: bool) -> VerifierKey:
    await prepare_rotation(folder)
    system, deadline = await load_system(folder.database, folder.keys), time.monotonic() + _WAIT_SECONDS
    while not force:
        living = (await living_writers(folder.database, system)).values()
        if not (lacking := [said for said in living if said.get("keys") != folder.keys.newest]):
            break
        if time.monotonic() > deadline:
            names = ", ".join(f"process {said.get('pid', '?')} on {said.get('host', '?')}" for said in lacking)
            hint = f"give it the files in {folder.keys.folder}, and run this again; it need not be restarted"
            raise ProxyError(f"nothing was rotated, because the new keys have not reached {names}", hint)
        await asyncio.sleep(0.1)
    return (await hand_over(folder, actor)).key
