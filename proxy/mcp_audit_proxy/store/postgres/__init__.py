"""PostgreSQL, for any number of replicas. It keeps to the SQL that CockroachDB also has."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import structlog

from mcp_audit_proxy.errors import StoreError
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store.activity import ALL_DERIVED
from mcp_audit_proxy.store.database import Rejected, Rows, Snapshot, Statement, Writer
from mcp_audit_proxy.store.pool import Pool
from mcp_audit_proxy.store.postgres import board
from mcp_audit_proxy.store.postgres.connection import Connection
from mcp_audit_proxy.store.postgres.server import Server

log = structlog.get_logger()

# Being a write, it makes the commit wait for the standby to have all that the transaction saw.
_TAKE_THE_HEAD = "BEGIN; UPDATE head SET settled = settled WHERE {newest}"
# While a long snapshot is open, every version of the head is kept. This finds the newest without reading them all.
_HEAD_INDEX = "CREATE INDEX IF NOT EXISTS head_settled ON head (settled)"


class PostgresDatabase:
    """The log, the query index and the board are each written over a connection of their own."""

    def __init__(self, settings: Settings) -> None:
        self._schema = settings.database_schema
        self._server = server = Server(settings)
        self._writer = Connection(server, "writer")
        self._indexer = Connection(server, "aside")
        self._write_lock, self._index_lock = asyncio.Lock(), asyncio.Lock()
        self._readers = Pool(lambda: Connection(server, "reader"), Connection.is_open, settings.failover_seconds)
        self.board = board.PostgresBoard(Connection(server, "aside"), self)

    @classmethod
    async def open(cls, settings: Settings) -> "PostgresDatabase":
        database = cls(settings)
        try:
            await database._prepare()
        except BaseException:
            await database.close()
            raise
        return database

    async def _prepare(self) -> None:
        query = "SELECT name, setting FROM pg_settings WHERE name {one_of}"
        async with self._readers.lend() as reader:
            found = dict(await reader.fetch(query, ["server_encoding", "fsync"]))
        if found["server_encoding"] != "UTF8":
            raise StoreError(f"{self._server} is not a UTF8 database", "create it with ENCODING 'UTF8'")
        if found.get("fsync") == "off":
            log.warning("PostgreSQL runs with fsync off, so a power cut can lose acknowledged records")
        tables = await self.tables()
        if {"head", "records"} <= tables and (missing := _derived_tables(tables)):
            # Another replica may be doing the same.
            with suppress(Rejected):
                async with self._indexer.transaction():
                    await self._indexer.run(missing)

    @property
    def outage(self) -> StoreError | None:
        return self._server.outage or self._server.blockage

    async def fetch(self, sql: str, *params: Any) -> list[Any]:
        async def read() -> list[Any]:
            async with self._readers.lend() as reader:
                return await reader.fetch(sql, *params)

        return await self._server.patiently(read)

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Snapshot]:
        async with self._readers.lend(snapshot=True) as reader:
            begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1"
            await self._server.patiently(lambda: reader.script(begin))
            async with reader.transaction(begin=None):
                yield reader

    def transaction(self) -> AbstractAsyncContextManager[Writer]:
        return self._writing(_TAKE_THE_HEAD)

    @asynccontextmanager
    async def creation(self) -> AsyncIterator[Writer]:
        async with self._writing("BEGIN; SET LOCAL idle_in_transaction_session_timeout = 0") as writer:
            # A role that may not create schemas is refused even with IF NOT EXISTS.
            if not await writer.fetch("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
                await writer.run([(f'CREATE SCHEMA "{self._schema}"', ())])
            yield writer
            await writer.run(_derived_tables(set()))

    @asynccontextmanager
    async def _writing(self, begin: str) -> AsyncIterator[Writer]:
        async with self._write_lock, self._writer.transaction(begin):
            yield self._writer

    async def commit_if(self, guard: Statement, inserts: Sequence[Rows]) -> bool:
        async with self._write_lock:
            return await self._writer.insert(inserts, guard)

    async def commit_index(self, guard: Statement, statements: Sequence[Statement]) -> bool:
        async def commit() -> bool:
            async with self._index_lock, self._indexer.transaction():
                if ours := await self._indexer.insert((), guard):
                    await self._indexer.run(statements)
                return ours

        return await self._server.patiently(commit)

    async def purge(self) -> bool:
        return False

    async def tables(self) -> set[str]:
        query = "SELECT tablename FROM pg_tables WHERE schemaname = ?"
        return {name for (name,) in await self.fetch(query, self._schema)}

    async def damage(self) -> str | None:
        query = """
            SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE n.nspname = ? AND (c.relrowsecurity OR c.relhasrules) AND c.relname {one_of}
        """
        names = [*await self.tables(), *(name for derived in ALL_DERIVED for name in derived.names)]
        for (name,) in await self.fetch(query, self._schema, names):
            return f'"{name}" has rules or row security, by which it could show each reader something else'
        return None

    def free_bytes(self) -> None:
        """PostgreSQL does not say."""

    def check_in_place(self) -> None:
        """Each commit's guard sees to that."""

    async def close(self) -> None:
        await self._server.close()


def _derived_tables(tables: set[str]) -> list[Statement]:
    """What holds nothing that the log does not, and so is made again when it is missing."""
    missing = [sql for derived in ALL_DERIVED for sql in derived.creation(tables)]
    missing += () if "board" in tables else board.TABLES
    return [(sql, ()) for sql in (*missing, _HEAD_INDEX)] if missing else []
