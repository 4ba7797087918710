"""Under `pin`, a tool whose definition nobody has approved is withheld. An upstream's first list is trusted."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import Any

from mcp_audit_proxy.ledger.group import Change
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.namespaces import SYSTEM
from mcp_audit_proxy.ledger.record import Record, members

FIRST_LIST_SEEN = "first list"
"""Stands among an upstream's approved digests once its first list has ended."""

# Keeps a leaf well within its size.
_PER_RECORD = 1000


async def approve(log: Log, upstream: str, digests: Collection[str], actor: Mapping[str, Any]) -> None:
    async def change(change: Change) -> None:
        rows = await change.fetch("SELECT digest FROM approvals WHERE upstream = ?", upstream)
        new = sorted(set(digests) - {digest for (digest,) in rows})
        change.insert("approvals", [(upstream, digest) for digest in new])
        for start in range(0, len(new), _PER_RECORD):
            fields = members({"upstream": upstream, "digests": new[start : start + _PER_RECORD]})
            change.records.append(Record(log.namespaces.system, "approval", fields, members(actor)))

    await log.ledger.transact(change)


class Pins:
    def __init__(self, log: Log) -> None:
        self._log = log
        self.count = 0
        self.approved: dict[str, set[str]] = defaultdict(set)

    async def refresh(self) -> None:
        """Take up what has been approved since."""
        [(count,)] = await self._log.database.fetch("SELECT count(*) FROM approvals")
        if count == self.count:
            return
        for leaf in await self._log.vouched("approval", SYSTEM):
            self.approved[leaf["upstream"]].update(leaf["digests"])
        self.count = count

    async def see(self, upstream: str, page: Mapping[str, str], *, first_page: bool, last_page: bool) -> None:
        """`page` gives each tool's digest. Clients may never ask for the first list's last page."""
        await self.refresh()
        if FIRST_LIST_SEEN in (approved := self.approved[upstream]):
            return
        marks = {f"name {sha256(name.encode(errors='replace')).hexdigest()[:16]}": one for name, one in page.items()}
        if approved and any(one not in approved and (first_page or mark in approved) for mark, one in marks.items()):
            # This is no longer the first list.
            new = [FIRST_LIST_SEEN]
        else:
            new = [*page.values(), *([FIRST_LIST_SEEN] if last_page else marks)]
        await approve(self._log, upstream, new, {"actor": "its first list"})
        await self.refresh()
