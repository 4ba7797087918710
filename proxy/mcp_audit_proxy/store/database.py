"""What the rest of the proxy may ask of a database.

SQL takes `?` parameters, and these words where databases differ:

    {blob}       the type of a column of bytes
    {row_key}    an integer primary key by which rows are stored
    {clustered}  after CREATE TABLE: store rows by their composite primary key
    {leaf}       the `leaf` column as JSON, for use with `->>`
    {one_of}     after a column: it equals an item of the next parameter, a list

Every method raises StoreError, whose text is for operators and never reaches a client.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeAlias

from mcp_audit_proxy.plugin import Reader

Statement: TypeAlias = tuple[str, Sequence[Any]]

# Keeps the number of distinct statements small enough for them all to stay prepared.
_ROWS_PER_INSERT = 64


class Writer(Reader, Protocol):
    """An open transaction that holds the write lock. It does not see the query index."""

    async def run(self, statements: Sequence[Statement]) -> None:
        """Run all of the statements or none. The transaction stays usable either way."""


class Database(Reader, Protocol):
    def snapshot(self) -> AbstractAsyncContextManager[Reader]:
        """Read one state of the database, whatever is committed meanwhile."""

    def transaction(self) -> AbstractAsyncContextManager[Writer]:
        """Take the write lock. The changes are durable once the block has been left without an error."""

    async def commit_if(self, guard: Statement, statements: Sequence[Statement]) -> bool:
        """Commit durably in one round trip, unless `guard` changes no row: then nothing is changed."""

    async def commit_index(self, guard: Statement, statements: Sequence[Statement]) -> bool:
        """As `commit_if`, for the tables of `index.py` alone. It neither takes the write lock nor syncs."""

    async def tables(self) -> set[str]: ...

    async def damage(self) -> str | None:
        """Describe anything that would make queries disagree with the rows, such as a broken index."""

    def free_bytes(self) -> int | None:
        """Room left to grow, if that can be known."""

    def check_in_place(self) -> None:
        """Raise if commits would go to files that have been deleted or replaced."""

    async def close(self) -> None: ...


def insert_rows(table: str, width: int, values: Sequence[Any], suffix: str = "") -> list[Statement]:
    """Insert rows of `width` columns, given as one flat sequence, in few statements."""
    row = f"({'?,' * (width - 1)}?)"
    step = _ROWS_PER_INSERT * width
    statements: list[Statement] = []
    for start in range(0, len(values), step):
        part = values[start : start + step]
        statements.append((f"INSERT INTO {table} VALUES {row}{f',{row}' * (len(part) // width - 1)} {suffix}", part))
    return statements
