"""Finds the primary among the URL's hosts, and knows whether it can be reached."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import asyncpg
from asyncpg.connect_utils import SessionAttribute

from mcp_audit_proxy.errors import StoreError
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store.database import Unavailable
from mcp_audit_proxy.store.postgres.sql import render
from mcp_audit_proxy.tasks import Tasks, until

T = TypeVar("T")
Role: TypeAlias = Literal["writer", "aside", "reader"]

FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(?P<user>[^/?]*@)?(?P<hosts>[^/?@]*)(?P<path>[^?@]*)(\?.*)?", re.I)
_URL_HINT = "write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with @ / ? # and % in the password percent-encoded"
_HARMLESS = re.compile("`|^root certificate file")
# libpq's own timing, which the driver would send to the server as settings. `stall_seconds` does their job.
_TIMING = re.compile(r"(?<=[?&])(connect_timeout|keepalives\w*|tcp_user_timeout)=[^&]*&?")
_WATCH_SECONDS = 0.2
_SETTINGS = {
    "application_name": "mcp-audit-proxy",
    # A commit that did not reach the standby is told of in a warning.
    "client_min_messages": "warning",
    "default_transaction_isolation": "read committed",
    "standard_conforming_strings": "on",
    "row_security": "off",
    "statement_timeout": "0",
    "transaction_timeout": "0",
    # Every query is written to follow indexes, and the tables grow faster than their statistics do.
    **dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_mergejoin", "enable_hashjoin", "jit"), "off"),
}
# One that this server does not know is left out.
_CONFIGURE = """
    SELECT pg_backend_pid(), count(set_config(name, value, false))
    FROM unnest(CAST(? AS TEXT[]), CAST(? AS TEXT[])) AS wanted (name, value) JOIN pg_settings USING (name)
"""


@dataclass(eq=False)
class Session:
    driver: "asyncpg.Connection[Any]"
    pid: int
    asked_at: float | None = None
    """When the request that is still unanswered was sent."""


class Server:
    def __init__(self, settings: Settings) -> None:
        if not (url := _URL.fullmatch((settings.database_url or "").strip())):
            raise StoreError("database_url is not a PostgreSQL URL", _URL_HINT)
        self._name = f"PostgreSQL at {url['hosts']}{url['path']}"
        query = _TIMING.sub("", url[4] or "").rstrip("?&")
        if "channel_binding=" in query:
            raise StoreError("database_url: channel_binding is not supported", "use sslmode=verify-full in its place")
        # The driver would spend all of its time on a first host that is silent, so each is tried by itself.
        self._urls = [f"postgresql://{url['user'] or ''}{h}{url['path']}{query}" for h in url["hosts"].split(",")]
        self._schema = settings.database_schema
        self._wait_seconds = settings.failover_seconds
        self._stall_seconds = settings.stall_seconds
        self._sessions: set[Session] = set()
        self._lost_at = 0.0
        self._full = False
        self.blocked_at = float("-inf")
        self.outage: Unavailable | None = None
        self._chores = Tasks()
        self._chores.every(_WATCH_SECONDS, self._watch)

    def __str__(self) -> str:
        return self._name

    async def connect(self, role: Role) -> Session:
        reasons, full = [], False
        for url in list(self._urls):
            try:
                async with asyncio.timeout(self._stall_seconds):
                    session = await self._open(url, role)
            except ValueError as error:
                # The driver's own message may quote the password.
                known = isinstance(error, asyncpg.ClientConfigurationError) and _HARMLESS.search(str(error))
                raise StoreError(f"database_url is not valid{f': {error}' if known else ''}", _URL_HINT) from None
            except FAILURES as error:
                full |= isinstance(error, asyncpg.TooManyConnectionsError)
                standby = isinstance(error, asyncpg.TargetServerAttributeNotMatched)
                reasons.append("it is not the primary" if standby else str(error) or "it does not answer")
                continue
            self._urls.sort(key=url.__ne__)
            self._sessions.add(session)
            self.outage = None
            return session
        failure = Unavailable(f"cannot connect to {self}: {'; '.join(reasons)}", "check database_url")
        self._full = full
        if not (full and any(not session.driver.is_closed() for session in self._sessions)):
            self._lost_at = self._lost_at if self.outage else time.monotonic()
            self.outage = failure
        raise failure

    @property
    def blockage(self) -> Unavailable | None:
        recent = time.monotonic() - self.blocked_at < 1.5 * self._stall_seconds
        return Unavailable(f"{self}: a table is locked by someone else") if recent else None

    async def patiently(self, step: Callable[[], Awaitable[T]]) -> T:
        """Do something that may be done twice, and wait out a failover for it."""
        began, pause = time.monotonic(), 0.0
        while True:
            if self.outage:
                left = min(began, self._lost_at) + self._wait_seconds - time.monotonic()
                await until(lambda: not self.outage, left, 0.05)
            if self.outage:
                raise Unavailable(str(self.outage))
            try:
                return await step()
            except Unavailable:
                if time.monotonic() - began > self._wait_seconds:
                    raise
            await asyncio.sleep(pause)
            pause = 0.05

    def drop(self, session: Session) -> None:
        self._sessions.discard(session)
        session.driver.terminate()

    async def close(self) -> None:
        await self._chores.cancel()
        for session in list(self._sessions):
            self.drop(session)

    async def _open(self, url: str, role: Role) -> Session:
        wanted = _SETTINGS | {"search_path": f'"{self._schema}"'}
        wanted["synchronous_commit"] = "on" if role == "writer" else "off"
        # The server ends the session of a replica that stalls while it holds a lock, reading or not.
        stall = "0" if role == "reader" else str(int(self._stall_seconds * 1000))
        wanted |= {"idle_in_transaction_session_timeout": stall, "tcp_user_timeout": stall}
        # The writer's callers are timed by the ledger. The others wait out a stalled replica, and no longer.
        wanted["lock_timeout"] = "0" if role == "writer" else str(int(self._stall_seconds * 1250))
        driver = await asyncpg.connect(url, target_session_attrs=SessionAttribute.read_write, statement_cache_size=512)
        try:
            [(pid, _)] = await driver.fetch(render(_CONFIGURE), list(wanted), list(wanted.values()))
        except BaseException:
            driver.terminate()
            raise
        return Session(driver, pid)

    async def _watch(self) -> None:
        """No request has a time limit. When one takes long, a new connection asks whether it is being worked on."""
        before = time.monotonic() - self._stall_seconds / 2
        slow = {one: one.asked_at for one in self._sessions if one.asked_at and one.asked_at < before}
        if not slow and not self.outage:
            return
        working = await self._working_pids()
        if slow and not self.outage:
            # An answer may be on its way.
            await asyncio.sleep(self._stall_seconds / 2)
        if working is not None and any(one.asked_at == at and one.pid not in working for one, at in slow.items()):
            # What became of that connection has most likely become of the others.
            for session in list(self._sessions):
                self.drop(session)

    async def _working_pids(self) -> set[int] | None:
        """Empty if the primary cannot be reached. None if it is there, and cannot tell."""
        try:
            session = await self.connect("reader")
        except Unavailable:
            return None if self._full else set()
        try:
            query = "SELECT pid FROM pg_stat_activity WHERE state = 'active'"
            return {pid for (pid,) in await session.driver.fetch(query, timeout=self._stall_seconds)} or None
        except FAILURES:
            return set()
        finally:
            self.drop(session)
