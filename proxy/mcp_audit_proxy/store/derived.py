"""Tables that say nothing that the leaves do not, so they can be thrown away and made again.

The database computes them, many records at a time and beside the writer, so that no call waits for their
B-trees. A reader that finds them behind brings them up to date first.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from mcp_audit_proxy.errors import StoreError
from mcp_audit_proxy.plugin import Reader
from mcp_audit_proxy.store.database import Database, Statement

STEP = 8192
_MARKED = "idx = size - 1 AND mac = last_mac"


@dataclass(frozen=True)
class Derived:
    mark: str
    """The table whose one row says how many records these cover."""
    tables: Sequence[str]
    definitions: Sequence[str]
    step: Callable[[int, int], list[Statement]]
    """What adds the records from one index up to another."""

    @property
    def names(self) -> set[str]:
        return {self.mark, *self.tables}

    def creation(self, existing: Collection[str]) -> list[str]:
        """Nothing if any of them exists: one that is missing beside the others has been tampered with."""
        mark = f"CREATE TABLE {self.mark} (size BIGINT NOT NULL, last_mac {{blob}})"
        return (
            [] if self.names & set(existing) else [mark, f"INSERT INTO {self.mark} VALUES (0, NULL)", *self.definitions]
        )

    async def extent(self, reader: Reader) -> tuple[int, int]:
        """How many records they cover, and how many there are. Those of some other log count as empty."""
        [row] = await reader.fetch(
            f"""SELECT (SELECT COALESCE(max(size), 0) FROM {self.mark} JOIN records ON {_MARKED}),
                      (SELECT COALESCE(max(idx) + 1, 0) FROM records)"""
        )
        return row[0], row[1]

    async def extend(self, database: Database, start: int, size: int) -> None:
        """Go on from the `start` that `extent` gave, until they cover at least `size` records."""
        mark = f"UPDATE {self.mark} SET size = ?, last_mac = (SELECT mac FROM records WHERE idx = ?)"
        while start < size:
            statements = self.step(start, end := min(size, start + STEP))
            if start:
                guard: Statement = (f"{mark} WHERE size = ?", (end, end - 1, start))
            else:
                guard = (f"{mark} WHERE NOT EXISTS (SELECT 1 FROM records WHERE {_MARKED})", (end, end - 1))
                statements[:0] = [(f"DELETE FROM {table}", ()) for table in self.tables]
            await database.commit_index(guard, statements)
            # Another process may have got there first.
            if (moved := (await self.extent(database))[0]) == start:
                raise StoreError("the query index cannot be brought up to date", "run `mcp-audit-proxy verify`")
            start = moved
