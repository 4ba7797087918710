"""An append either becomes durable and signed, or raises.

Commits are grouped without a timer: whatever queues during one goes into the next.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import structlog

from mcp_audit_proxy.errors import ProxyError, StoreError, Tampered
from mcp_audit_proxy.ledger.appender import Appender
from mcp_audit_proxy.ledger.outside import CheckpointFile
from mcp_audit_proxy.ledger.record import Record
from mcp_audit_proxy.store import index
from mcp_audit_proxy.store.database import Database, Statement, Writer, insert_rows
from mcp_audit_proxy.tasks import Tasks

T = TypeVar("T")
log = structlog.get_logger()

MAX_QUEUED_RECORDS = 10_000
MAX_QUEUED_BYTES = 256 << 20
_CHORE_SECONDS = 0.25
_CALM_TURNS, _MAX_TURNS = 3, 16
_STOPPED_HINT = (
    "nothing more will be signed; run `mcp-audit-proxy verify`, then restore the newest copy of the store, "
    "or keep this data folder as evidence and start a new one"
)


class Change:
    """Writes to tables, and the records that account for them. All are committed or none."""

    def __init__(self, writer: Writer) -> None:
        self.fetch = writer.fetch
        self.statements: list[Statement] = []
        self.records: list[Record] = []

    def execute(self, sql: str, *params: Any) -> None:
        self.statements.append((sql, params))

    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            self.statements += insert_rows(table, len(rows[0]), [value for row in rows for value in row])


_Changer = Callable[[Change], Awaitable[Any]]


class Ledger:
    def __init__(self, database: Database, appender: Appender, outside: CheckpointFile, reserve_bytes: int) -> None:
        self._database = database
        self._appender = appender
        self._outside = outside
        self._reserve_bytes = reserve_bytes
        self._loop = asyncio.get_running_loop()
        self._records: list[Record] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._changes: list[tuple[_Changer, asyncio.Future[Any]]] = []
        self._owed: deque[Record] = deque(maxlen=MAX_QUEUED_RECORDS)
        self._queued_bytes = 0
        self._wake: asyncio.Future[None] | None = None
        self._in_step = False
        self._indexed_size = 0
        self._crowded = False
        self._closing = False
        self._short_of_space: ProxyError | None = None
        self._failure: ProxyError | None = None
        self._stopped: ProxyError | None = None
        self._writing = asyncio.create_task(self._write())
        self._copying, self._paying = asyncio.Lock(), asyncio.Lock()
        self._chores = Tasks()
        self._chores.every(_CHORE_SECONDS, self._keep_outside_copy)
        self._chores.every(_CHORE_SECONDS, self._watch_store)
        self._chores.every(_CHORE_SECONDS, self._index)

    @property
    def problem(self) -> ProxyError | None:
        """Why new calls cannot be recorded now, if they cannot."""
        return self._stopped or self._failure or self._short_of_space

    @property
    def failing(self) -> bool:
        """Whether nothing at all can be written."""
        return bool(self._stopped or self._failure)

    def check_room(self) -> None:
        """Raise unless a new call may be taken on. Results and administration do not ask."""
        if problem := self._stopped or self._short_of_space:
            raise StoreError(str(problem))
        if len(self._records) >= MAX_QUEUED_RECORDS or self._queued_bytes >= MAX_QUEUED_BYTES:
            raise StoreError("the log's queue is full")

    def append(self, record: Record) -> asyncio.Future[None]:
        """Queue a record. The future is done once it is on disk, and raises ProxyError if it is not."""
        future = self._loop.create_future()
        self._records.append(record)
        self._waiters.append(future)
        self._queued_bytes += len(record.sealed)
        if self._wake:
            self._nudge()
        return future

    def owe(self, record: Record) -> None:
        """Write a record that nothing waits for: soon, or as soon as the store works again."""
        self._owed.append(record)

    async def transact(self, changer: Callable[[Change], Awaitable[T]]) -> T:
        """Run `changer` under the write lock. Return its value once its change is on disk."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._changes.append((changer, future))
        self._nudge()
        return await future

    async def check_head(self) -> None:
        """Raise Tampered if the stored head must not be extended."""
        await self.transact(_no_change)
        self._measure_space()

    async def close(self) -> None:
        # Cancelling these would not stop their writes, which would then race with the last ones below.
        async with self._copying, self._paying:
            await self._chores.cancel()
        try:
            if self._owed:
                await self._pay_owed()
            await self._keep_outside_copy()
            await self._index()
        except (ProxyError, OSError) as error:
            log.error(str(error))
        self._closing = True
        self._nudge()
        await self._writing

    def _nudge(self) -> None:
        if self._wake:
            self._wake.set_result(None)
            self._wake = None

    async def _write(self) -> None:
        while self._records or self._changes or not self._closing:
            if self._records or self._changes:
                await self._let_ready_calls_join()
                await self._write_group()
            else:
                self._wake = self._loop.create_future()
                await self._wake

    async def _let_ready_calls_join(self) -> None:
        """Requests that have already arrived need a few turns of the loop to reach the queue. No time is waited."""
        calm = 0
        for _ in range(_MAX_TURNS if self._crowded else 0):
            queued = len(self._records)
            await asyncio.sleep(0)
            calm = calm + 1 if len(self._records) == queued else 0
            if calm == _CALM_TURNS:
                break
        self._crowded = len(self._records) > 1

    async def _write_group(self) -> None:
        records, waiters, changes = self._records, self._waiters, self._changes
        self._records, self._waiters, self._changes, self._queued_bytes = [], [], [], 0
        try:
            if self._stopped:
                raise self._stopped.with_traceback(None)
            if changes or not await self._commit_quickly(records):
                await self._commit_under_lock(records, changes)
        except Exception as error:  # noqa: BLE001 - whatever it is, the waiters must hear of it
            failure = self._note_failure(error)
            for future in (*waiters, *(future for _, future in changes)):
                if not future.done():
                    future.set_exception(failure)
            return
        if self._failure and records:
            self._failure = None
            log.info("the store can be written again")
        for future in waiters:
            if not future.done():
                future.set_result(None)

    async def _commit_quickly(self, records: list[Record]) -> bool:
        if not self._in_step or self._outside.changed():
            return False
        append = self._appender.prepare(records)
        if not await self._database.commit_if(append.guard, append.statements):
            return False
        append.committed()
        return True

    async def _commit_under_lock(
        self, records: list[Record], changes: list[tuple[_Changer, asyncio.Future[Any]]]
    ) -> None:
        done = []
        append = None
        async with self._database.transaction() as writer:
            await self._appender.catch_up(writer)
            for changer, future in changes:
                change = Change(writer)
                try:
                    value = await changer(change)
                    if change.statements:
                        await writer.run(change.statements)
                except Exception as error:  # noqa: BLE001 - it belongs to this change alone
                    if not future.done():
                        future.set_exception(error)
                    continue
                records += change.records
                done.append((future, value))
            if records:
                append = self._appender.prepare(records)
                await writer.run([append.guard, *append.statements])
        if append:
            append.committed()
        self._in_step = True
        for future, value in done:
            if not future.done():
                future.set_result(value)

    def _note_failure(self, error: Exception) -> ProxyError:
        self._in_step = False
        if isinstance(error, Tampered):
            error.hint = _STOPPED_HINT
            self._stopped = error
        failure = error if isinstance(error, ProxyError) else StoreError(f"the log cannot be written: {error!r}")
        if self._appender.checkpoint and str(failure) != str(self._failure):
            log.error("calls are refused", reason=str(failure), hint=failure.hint)
        self._failure = failure
        return failure

    async def _keep_outside_copy(self) -> None:
        if self._stopped or not self._appender.checkpoint:
            return
        if self._outside.changed():
            await self.transact(_no_change)
        known, ours = self._outside.known, self._appender.checkpoint
        if self._appender.extends_outside and (known is None or known.size < ours.size):
            async with self._copying:
                await asyncio.to_thread(self._outside.replace, ours, known)

    async def _watch_store(self) -> None:
        if self._stopped or not self._appender.checkpoint:
            return
        try:
            self._database.check_in_place()
        except StoreError as error:
            self._stopped = error
            raise
        self._measure_space()
        if self._failure or self._owed:
            with suppress(ProxyError):
                await self._pay_owed()

    async def _pay_owed(self) -> None:
        owed = list(self._owed)

        async def write(change: Change) -> None:
            # A write that changes nothing still shows whether the store works.
            change.execute("UPDATE head SET settled = settled + 1")
            change.execute("UPDATE head SET settled = settled - 1")
            change.records += owed

        async with self._paying:
            await self.transact(write)
        for _ in owed:
            self._owed.popleft()
        self._failure = None

    def _measure_space(self) -> None:
        free = self._database.free_bytes()
        if free is None or free >= self._reserve_bytes:
            self._short_of_space = None
        elif not self._short_of_space:
            self._short_of_space = StoreError(f"less than {self._reserve_bytes} bytes of disk are free (reserve_bytes)")
            log.error("new calls are refused", reason=str(self._short_of_space))

    async def _index(self) -> None:
        ours = self._appender.checkpoint
        if ours and ours.size != self._indexed_size and not self.failing:
            await index.catch_up(self._database)
            self._indexed_size = ours.size


async def _no_change(_: Change) -> None:
    """Going through the queue is itself the check of the head."""
