"""One connection, which is made again when it is next needed after breaking."""

import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import asyncpg

from mcp_audit_proxy.errors import StoreError
from mcp_audit_proxy.store.database import Rejected, Rows, Statement, Unavailable, Write
from mcp_audit_proxy.store.postgres.server import FAILURES, Role, Server, Session
from mcp_audit_proxy.store.postgres.sql import one_statement, render, without_nul

T = TypeVar("T")

# By SQLSTATE: a lost connection, a server that is stopping or has become a standby, and a transaction that must be
# tried again.
_PASSING = ("08", "57", "25006", "25P03", "25P04", "40")
# A prepared statement, by another replica's migration.
_OUTDATED = (asyncpg.InvalidCachedStatementError, asyncpg.OutdatedSchemaCacheError)
_LOCK_TIMEOUT = "55P03"
_REFUSED = ("0A", "2", "42", "54")


class Connection:
    def __init__(self, server: Server, role: Role) -> None:
        self.server = server
        self._role: Role = role
        self._session: Session | None = None
        self._in_transaction = False
        self._unreplicated = False

    async def fetch(self, sql: str, *params: Any) -> list[Any]:
        session = await self._connected()
        return await self._ask(session, session.driver.fetch(render(sql), *map(without_nul, params)))

    async def batches(self, sql: str, size: int) -> AsyncIterator[list[Any]]:
        session = await self._connected()
        await self.script(f"DECLARE batches CURSOR FOR {sql}")
        # A statement that is not kept, since the cursor's columns differ each time.
        fetch = await self._ask(session, session.driver.prepare(f"FETCH {size} FROM batches"))
        while rows := await self._ask(session, fetch.fetch()):
            yield rows
        await self.script("CLOSE batches")

    async def script(self, sql: str) -> None:
        """Any number of statements without parameters, in one round trip."""
        session = await self._connected()
        await self._ask(session, session.driver.execute(render(sql)))

    async def insert(self, inserts: Sequence[Rows], guard: Statement | None) -> bool:
        sql, params = one_statement(inserts, guard)
        return bool((await self.fetch(sql, *params))[0][0])

    async def run(self, writes: Sequence[Write], guard: Statement | None = None) -> None:
        inserts: list[Rows] = []
        for write in writes:
            if isinstance(write, Rows):
                inserts.append(write)
                continue
            if inserts:
                await self.insert(inserts, None)
                inserts = []
            await (self.fetch(write[0], *write[1]) if write[1] else self.script(write[0]))
        if (inserts or guard) and not await self.insert(inserts, guard):
            raise StoreError(f"{self.server}: the head could not be moved", "run `mcp-audit-proxy verify`")

    @asynccontextmanager
    async def transaction(self, begin: str | None = "BEGIN") -> AsyncIterator[None]:
        try:
            if begin:
                await self.script(begin)
            self._in_transaction = True
            yield
            await self.script("COMMIT")
        except BaseException:
            self._in_transaction = True
            with suppress(StoreError):
                await self.script("ROLLBACK")
            raise
        finally:
            self._in_transaction = False

    def is_open(self) -> bool:
        return bool(self._session and not self._session.driver.is_closed())

    async def _connected(self) -> Session:
        if self._session and self.is_open():
            return self._session
        if self._session:
            self.server.drop(self._session)
        if self._in_transaction:
            raise Unavailable(f"{self.server}: the connection was lost")
        self._session = await self.server.connect(self._role)
        self._session.driver.add_log_listener(self._hear)
        return self._session

    def _hear(self, _: object, message: Any) -> None:
        # A commit whose wait for the standby was cancelled succeeds, with only this warning.
        self._unreplicated |= "syncrep" in (getattr(message, "server_source_filename", None) or "")

    async def _ask(self, session: Session, request: Awaitable[T]) -> T:
        session.asked_at, self._unreplicated = time.monotonic(), False
        try:
            answer = await request
        except FAILURES as error:
            state = getattr(error, "sqlstate", None) or "08"
            if state == _LOCK_TIMEOUT:
                self.server.blocked_at = time.monotonic()
                raise Unavailable(f"{self.server}: {error}") from None
            if state.startswith(_PASSING) or isinstance(error, _OUTDATED) or session.driver.is_closed():
                self.server.drop(session)
                raise Unavailable(f"{self.server}: {error}") from None
            # Its details would quote the row.
            kind = Rejected if state.startswith(_REFUSED) else StoreError
            raise kind(f"{self.server}: {error.args[0]}") from None
        except BaseException:
            self.server.drop(session)
            raise
        finally:
            session.asked_at = None
        if self._unreplicated:
            raise Unavailable(f"{self.server}: a commit did not wait for the standby")
        return answer
