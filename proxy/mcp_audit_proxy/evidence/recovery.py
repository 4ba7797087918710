"""After a restore: put the gap on record, go on under a new key and origin, and redo what must not be undone."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from mcp_audit_proxy.access.tokens import list_tokens, revoke_token
from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.eraser import Doomed, Eraser
from mcp_audit_proxy.evidence.erasure import erase_namespace
from mcp_audit_proxy.evidence.holds import place_hold, release_hold
from mcp_audit_proxy.evidence.retention import apply_retention, last_retention
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.checkpoint import Checkpoint
from mcp_audit_proxy.ledger.coverage import covered_by
from mcp_audit_proxy.ledger.folder import RESTORED, Folder
from mcp_audit_proxy.ledger.keys import add_keys
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.notes import read_notes
from mcp_audit_proxy.ledger.record import TOMBSTONE_BYTES
from mcp_audit_proxy.ledger.succession import hand_over
from mcp_audit_proxy.plugin import Keeper


async def not_extended(folder: Folder, head: Checkpoint, known: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those of `known` that cover records which the store lacks, and which no earlier recovery accounts for."""
    lost = []
    for one in known:
        if one.key.origin == head.key.origin or folder.keys.age(one) < folder.keys.age(head):
            try:
                await proofs.require_extends(folder.database, head, one, "it")
            except Tampered:
                lost.append(one)
    return lost


async def record_gap(folder: Folder, lost: Sequence[Checkpoint], context: Mapping[str, Any]) -> Checkpoint:
    # Marked first, so that no proxy can start on the new origin without the notes having been replayed.
    folder.outside.path.parent.mkdir(mode=0o700, exist_ok=True)
    folder.outside.replay_mark.touch()
    add_keys(folder.keys.folder)
    folder.keys.reload()
    context = {**context, "checkpoints": [one.note.decode() for one in lost]}
    return await hand_over(folder, context, max((one.size for one in lost), default=0))


async def allow_writing(folder: Folder) -> None:
    if await folder.awaits_recovery():
        async with folder.database.transaction() as writer:
            await writer.run([(f"DROP TABLE {RESTORED}", ())])


async def replay_notes(log: Log, keepers: Mapping[str, Keeper]) -> int:
    """Redo what this folder has notes of and the store lacks. Return how much that was."""
    notes, actor = read_notes(log.outside.path.parent), {"actor": "recover"}
    revoked = {leaf["token"] for leaf in notes if leaf["kind"] == "revocation"}
    due = [token for token in await list_tokens(log) if token.id in revoked and token.revoked_us is None]
    for token in due:
        await revoke_token(log, token.id, actor)
    # An erasure was allowed when it was made, whatever holds the restored store has.
    eraser, done = Eraser(log, keepers, None, actor), len(due)
    for leaf in notes:
        if leaf["kind"] == "release" and await log.database.fetch("SELECT 1 FROM holds WHERE id = ?", leaf["hold"]):
            await release_hold(log, leaf["hold"], None, actor)
            done += 1
        elif leaf["kind"] in ("hold", "erasure") and not await log.namespaces.missing([leaf["of"]]):
            done += await (_hold_again(log, leaf) if leaf["kind"] == "hold" else _erase_again(log, eraser, leaf))
    if eraser.counts:
        await eraser.attest({"by": "recover"})
    # An erasure does not cover what retention had already taken.
    before_us = max((leaf.get("before", 0) for leaf in notes), default=0)
    if before_us > (await last_retention(log) or {}).get("before", 0):
        await apply_retention(log, (time.time() - before_us / 1e6) / 86_400, actor)
        done += 1
    log.outside.replay_mark.unlink(missing_ok=True)
    return done


async def _hold_again(log: Log, leaf: Mapping[str, Any]) -> bool:
    if await scan.newest_leaf(log, "hold", "hold", leaf["hold"]):
        return False
    await place_hold(
        log, leaf["of"], "placed among the records that a restore lost", {"actor": "recover"}, leaf["hold"]
    )
    return True


async def _erase_again(log: Log, eraser: Eraser, leaf: Mapping[str, Any]) -> bool:
    namespace = await log.namespaces.get(leaf["of"])
    if leaf.get("closes"):
        await erase_namespace(log, eraser, namespace, {"actor": "recover"})
        return True
    # An index past the gap now belongs to a newer record.
    query = f"""SELECT idx, length(sealed) FROM records WHERE idx {{one_of}} AND length(sealed) > {TOMBSTONE_BYTES}
                AND {{leaf}} ->> 'ns' = ? AND CAST({{leaf}} ->> 'time' AS BIGINT) <= ?"""
    rows = await log.database.fetch(query, sorted(covered_by(leaf)), namespace.id, leaf["time"])
    await eraser.erase(namespace, [Doomed(*row) for row in rows])
    return bool(rows)
