"""A record that comes late, for a call or a namespace that has been erased, is stored without its payload."""

from collections.abc import Iterable

import orjson

from mcp_audit_proxy.ledger.cipher import Cipher
from mcp_audit_proxy.ledger.record import Record
from mcp_audit_proxy.ledger.vouching import is_authentic
from mcp_audit_proxy.plugin import Reader

# A process that starts needs only those that could concern what it read a moment ago.
_AT_START = 1000
_NEW = "SELECT idx, leaf, mac FROM fences f JOIN records USING (idx) WHERE f.idx > ? ORDER BY f.idx DESC LIMIT ?"


class Fences:
    """The table `fences` lists the erasure records that name open calls, or close or remove a namespace."""

    def __init__(self, system: Cipher) -> None:
        self._system = system
        self._newest: int | None = None
        self.stored = False
        """Whether the store has been migrated to have that table."""
        self.namespaces: dict[str, int] = {}
        self.calls: dict[str, int] = {}
        """For each, the index of the erasure."""

    async def refresh(self, reader: Reader) -> None:
        if not self.stored:
            return
        rows = await reader.fetch(_NEW, self._newest or 0, _AT_START if self._newest is None else 1 << 62)
        for idx, text, mac in rows:
            if is_authentic(self._system, text, mac) and (leaf := orjson.loads(text))["kind"] == "erasure":
                self.calls |= dict.fromkeys(leaf.get("calls", ()), idx)
                self.namespaces |= {leaf["of"]: idx} if leaf.get("closes") else {}
        self._newest = rows[0][0] if rows else self._newest or 0

    def around(self, record: Record) -> int | None:
        return self.namespaces.get(record.namespace.id) or (self.calls.get(record.call_id) if self.calls else None)

    def strip(self, records: Iterable[Record]) -> None:
        for record in records if self.namespaces or self.calls else ():
            if erasure := self.around(record):
                record.strip(erasure)
