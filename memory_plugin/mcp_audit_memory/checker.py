"""The memory tables must hold exactly what the records say was stored and not deleted."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mcp_audit_memory.rows import FIXED_COLUMNS, TERM, row_hash
from mcp_audit_proxy.plugin import Reader, Tampered

_PAGE = 200
_TERMS_PAGE = 20_000
_LOWEST = -(1 << 63)


@dataclass(slots=True)
class _Due:
    index: int
    row: str
    accesses: int = 0


class MemoryChecker:
    def __init__(self) -> None:
        self._due: dict[str, _Due] = {}
        self._key = os.urandom(16)

    def see(self, leaf: Mapping[str, Any]) -> None:
        match leaf["kind"]:
            case "memory.store":
                self._due[leaf["memory"]] = _Due(leaf["index"], leaf["row"])
            case "memory.delete":
                self._due.pop(leaf["memory"], None)
            case "memory.recall":
                for memory_id in self._due.keys() & leaf["memories"]:
                    self._due[memory_id].accesses += 1

    async def finish(self, reader: Reader) -> None:
        # The index is compared by a keyed sum for each memory, so neither side is held whole.
        sums: Counter[Any] = Counter()
        records: dict[int, int] = {}
        after, strays = _LOWEST, 0
        query = f"SELECT {FIXED_COLUMNS}, accesses FROM memories WHERE seq >= ? ORDER BY seq LIMIT {_PAGE}"
        while page := await reader.fetch(query, after):
            for *row, accesses in page:
                seq, memory_id, *_, length, packed, _ = row
                if not (due := self._due.pop(memory_id, None)):
                    strays += 1
                    continue
                if (due.row, due.accesses) != (row_hash(row), accesses):
                    raise Tampered('its row in the table "memories" was altered', due.index)
                records[seq] = due.index
                sums[seq] = sum(self._weigh(term, count, length) for term, count in TERM.iter_unpack(packed))
            after = page[-1][0] + 1
        for due in self._due.values():
            raise Tampered('its row in the table "memories" is missing', due.index)
        if strays:
            raise Tampered('the table "memories" has a row that no record accounts for')
        await self._subtract_index(reader, sums)
        for seq, remainder in sums.items():
            if remainder:
                raise Tampered('its rows in the table "memory_terms" are missing or were altered', records.get(seq))

    async def _subtract_index(self, reader: Reader, sums: Counter[Any]) -> None:
        select, order = ("SELECT term, memory, count, length FROM memory_terms", f"ORDER BY 1, 2 LIMIT {_TERMS_PAGE}")
        page = await reader.fetch(f"{select} {order}")
        while page:
            for term, seq, count, length in page:
                sums[seq] -= self._weigh(term, count, length)
            page = await reader.fetch(f"{select} WHERE (term, memory) > (?, ?) {order}", *page[-1][:2])

    def _weigh(self, *posting: object) -> int:
        return int.from_bytes(hashlib.blake2b(repr(posting).encode(), key=self._key, digest_size=16).digest())
