"""What the rest of the proxy may ask of a database.

SQL takes `?` parameters, and these words where databases differ:

    {blob}       the type of a column of bytes
    {row_key}    an integer primary key by which rows are stored
    {clustered}  after CREATE TABLE: store rows by their composite primary key
    {in_order}   after an index's columns: rows that agree in them are in the order of `idx`
    {leaf}       the `leaf` column as JSON, for use with `->>`
    {once}       at the end of a subquery: compute its columns once for each row
    {one_of}     after a column: it equals an item of the next parameter, a list
    {newest}     a condition that finds the one row of `head`, however many old versions of it are kept

`+idx` keeps a database from walking the whole log in order, where another index leads to the few rows wanted.

Every method raises StoreError, whose text is for operators and never reaches a client.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from mcp_audit_proxy.errors import StoreError
from mcp_audit_proxy.plugin import Reader


class Rows(NamedTuple):
    """Rows to insert, of `width` columns each, as one flat sequence."""

    table: str
    width: int
    values: Sequence[Any]
    suffix: str = ""

    @classmethod
    def of(cls, table: str, rows: Sequence[Sequence[Any]], suffix: str = "") -> "Rows":
        return cls(table, len(rows[0]) if rows else 1, [value for row in rows for value in row], suffix)


Statement: TypeAlias = tuple[str, Sequence[Any]]
Write: TypeAlias = Statement | Rows


class Unavailable(StoreError):
    """It may work if it is tried again. If it was a commit, it may also have been made."""


class Rejected(StoreError):
    """The database works, and refused this statement."""


class Snapshot(Reader, Protocol):
    def batches(self, sql: str, size: int) -> AsyncIterator[list[Any]]:
        """A query's rows, `size` at a time."""


class Writer(Reader, Protocol):
    """An open transaction. It does not see the query index, and is of no further use after an error."""

    async def run(self, writes: Sequence[Write], guard: Statement | None = None) -> None:
        """`guard` is a write that must change a row."""


class BoardTable(Protocol):
    """Rows that replicas leave for each other. They expire, and are neither recorded nor synced."""

    async def read(self, keys: list[bytes]) -> dict[bytes, bytes]: ...

    async def edit(
        self, keys: list[bytes], editor: Callable[[dict[bytes, bytes]], list[tuple[bytes, bytes, float]]]
    ) -> None:
        """Lock these rows, and write those that `editor` returns, each with its seconds to live. It may run again."""


class Database(Reader, Protocol):
    @property
    def board(self) -> BoardTable | None:
        """Only a database that replicas can share has one."""

    @property
    def outage(self) -> StoreError | None:
        """Why the database cannot be reached, if that is known to be so."""

    def snapshot(self) -> AbstractAsyncContextManager[Snapshot]:
        """Read one state of the database, whatever is committed meanwhile."""

    def transaction(self) -> AbstractAsyncContextManager[Writer]:
        """Take the write lock. All that was written or seen is durable once the block is left without an error."""

    def creation(self) -> AbstractAsyncContextManager[Writer]:
        """The transaction that makes a log's tables. Of several at once, all but one raise Rejected."""

    async def commit_if(self, guard: Statement, inserts: Sequence[Rows]) -> bool:
        """Commit durably in one round trip, unless `guard` changes no row: then nothing is changed."""

    async def commit_index(self, guard: Statement, statements: Sequence[Statement]) -> bool:
        """As `commit_if`, for the tables of `derived.py` alone. It neither takes the write lock nor syncs."""

    async def purge(self) -> bool:
        """See to it that nothing deleted is left in the database's files. Return False if it has no way to."""

    async def tables(self) -> set[str]: ...

    async def damage(self) -> str | None:
        """Describe anything that would make queries disagree with the rows, such as a broken index."""

    def free_bytes(self) -> int | None:
        """Room left to grow, if that can be known."""

    def check_in_place(self) -> None:
        """Raise if commits would go to files that have been deleted or replaced."""

    async def close(self) -> None: ...
