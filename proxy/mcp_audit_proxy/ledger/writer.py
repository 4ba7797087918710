"""An append either becomes durable and signed, or raises.

Commits are grouped without a timer: whatever queues during one goes into the next. While the database is
away a group is tried again and again, and its callers wait for `failover_seconds`.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import structlog

from mcp_audit_proxy.errors import ProxyError, StoreError, Tampered
from mcp_audit_proxy.histogram import Histogram
from mcp_audit_proxy.ledger.appender import Appender
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.committer import Committer
from mcp_audit_proxy.ledger.fences import Fences
from mcp_audit_proxy.ledger.group import Attempt, Change, Group, InDoubt
from mcp_audit_proxy.ledger.keys import Keys, UnknownKey
from mcp_audit_proxy.ledger.notes import Notes
from mcp_audit_proxy.ledger.outside import CheckpointFile
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store import index
from mcp_audit_proxy.store.database import Database, Rejected, Unavailable
from mcp_audit_proxy.tasks import Tasks, until

T = TypeVar("T")
log = structlog.get_logger()

MAX_QUEUED_RECORDS = 10_000
MAX_QUEUED_BYTES = 256 << 20
# A larger group is no quicker for each byte, and keeps its small records waiting.
_GROUP_BYTES = 1 << 20
_CHORE_SECONDS = 0.25
_RETRY_SECONDS = 0.1
_CALM_TURNS, _MAX_TURNS = 3, 16
_STOPPED_HINT = (
    "nothing more will be signed; run `mcp-audit-proxy verify`, then put back the newest copy of the store, "
    "and run `mcp-audit-proxy recover` if that is older than the log was"
)


class Ledger:
    def __init__(
        self, database: Database, keys: Keys, system: Namespace, outside: CheckpointFile, settings: Settings
    ) -> None:
        self._database = database
        self._system = system
        self._outside = outside
        self._settings = settings
        self._appender = Appender(keys, system, outside)
        self.fences = Fences(system)
        self._committer = Committer(database, self._appender, outside, self.fences)
        self._notes = Notes(outside.path.parent, system)
        self._loop = asyncio.get_running_loop()
        self._queue = deque([Group()])
        """The last group takes what comes."""
        self._committing: Group | None = None
        self._owed: dict[Record, None] = {}
        self._wake: asyncio.Future[None] | None = None
        self._indexed_size = 0
        self._crowded = False
        self._closing = False
        self._short_of_space: ProxyError | None = None
        self._stalled: ProxyError | None = None
        self._overdue: ProxyError | None = None
        self._failure: ProxyError | None = None
        self._stopped: ProxyError | None = None
        self.troubled_at = float("-inf")
        """When a commit last failed or stalled."""
        self.commits = Histogram()
        self._writing = asyncio.create_task(self._write())
        self._copying = asyncio.Lock()
        self._chores, self._watchdog = Tasks(), Tasks()
        self._chores.every(_CHORE_SECONDS, self._keep_outside_copy)
        self._chores.every(_CHORE_SECONDS, self._watch_store)
        self._chores.every(_CHORE_SECONDS, self._index)
        self._watchdog.every(_CHORE_SECONDS, self._watch_waits)

    @property
    def problem(self) -> ProxyError | None:
        """Why new calls cannot be recorded now, if they cannot."""
        return self._stopped or self._failure or self._stalled or self._database.outage or self._short_of_space

    @property
    def failing(self) -> bool:
        """Whether nothing at all can be written."""
        return bool(self._stopped or self._failure or self._stalled)

    @property
    def queued_records(self) -> int:
        return sum(len(group.records) for group in (*self._queue, self._committing) if group)

    def check_room(self) -> None:
        """Raise unless a new call may be taken on. Results and administration do not ask."""
        if problem := self._stopped or self._short_of_space:
            raise StoreError(str(problem))
        if len(self._queue[-1].records) >= MAX_QUEUED_RECORDS or (
            len(self._queue) > 1 and sum(group.size for group in self._queue) >= MAX_QUEUED_BYTES
        ):
            raise StoreError("the log's queue is full")

    def append(self, record: Record) -> asyncio.Future[None]:
        """Queue a record. The future is done once it is on disk, and raises ProxyError if that is not known."""
        future, group = self._loop.create_future(), self._queue[-1]
        group.records.append(record)
        group.waiters.append(future)
        group.size += record.size
        if self._overdue:
            group.fail(self._overdue.with_traceback(None))
        elif group.size >= _GROUP_BYTES:
            self._queue.append(Group())
        if self._wake:
            self._nudge()
        return future

    def owe(self, record: Record) -> None:
        """Write a record that nothing waits for: soon, or as soon as the store works again."""
        if len(self._owed) < MAX_QUEUED_RECORDS:
            self._owed[record] = None

    async def transact(self, changer: Callable[[Change], Awaitable[T]], *, patient: bool = False) -> T:
        """Run `changer` under the write lock. Return its value once its change is on disk.

        It is run again if its commit fails. If it adds no record, it may be run again though the commit was made.
        """
        if self._overdue:
            raise self._overdue.with_traceback(None)
        future: asyncio.Future[T] = self._loop.create_future()
        self._queue[-1].changes.append((changer, future))
        self._queue[-1].patient |= patient
        self._nudge()
        return await future

    def stop(self, reason: ProxyError) -> None:
        """Sign nothing more."""
        self._stopped = reason

    async def check_head(self) -> None:
        """Raise Tampered if the stored head must not be extended."""
        await self.transact(_no_change)
        self._measure_space()

    async def close(self) -> None:
        # Cancelling this would not stop its write, which would then race with the last one below.
        async with self._copying:
            await self._chores.cancel()
        try:
            if self._owed:
                await self.transact(_no_change)
            await self._keep_outside_copy()
            await self._index()
        except (ProxyError, OSError) as error:
            log.error(str(error))
        self._closing = True
        self._nudge()
        await until(lambda: self._writing.done() or bool(self._overdue), float("inf"), 0.001)
        self._writing.cancel()
        await asyncio.wait([self._writing])
        await self._watchdog.cancel()

    def _nudge(self) -> None:
        if self._wake:
            self._wake.set_result(None)
            self._wake = None

    async def _write(self) -> None:
        queue = self._queue
        while queue[0] or len(queue) > 1 or not self._closing:
            if not queue[0] and len(queue) == 1:
                self._wake = self._loop.create_future()
                await self._wake
                continue
            await self._let_ready_calls_join()
            self._committing = group = queue.popleft()
            if not queue:
                queue.append(Group())
            began = time.monotonic()
            await self._write_group(group)
            self.commits.add(time.monotonic() - began)
            self._committing = self._stalled = self._overdue = None

    async def _let_ready_calls_join(self) -> None:
        """Requests that have already arrived need a few turns of the loop to reach the queue. No time is waited."""
        calm, records = 0, self._queue[0].records
        for _ in range(_MAX_TURNS if self._crowded else 0):
            queued = len(records)
            await asyncio.sleep(0)
            calm = calm + 1 if len(records) == queued else 0
            if calm == _CALM_TURNS:
                break
        self._crowded = len(records) > 1

    async def _write_group(self, group: Group) -> None:
        try:
            attempt = await self._commit(group)
        except Exception as error:  # noqa: BLE001 - whatever it is, the waiters must hear of it
            if not (isinstance(error, Rejected) and group.changes):
                group.fail(self._note_failure(error))
            elif len(parts := group.parts()) > 1:
                # One change is at fault. Tried one by one, only that one fails.
                self._queue.extendleft(reversed(parts))
            else:
                group.fail(error)
            if group.given_up:
                group.given_up.landed.set_result(False)
            return
        for record in attempt.owed:
            self._owed.pop(record, None)
        if self._failure and (attempt.wrote or isinstance(self._failure, Unavailable)):
            self._failure = None
            log.info("the store can be written again")
        group.succeed(attempt)

    async def _commit(self, group: Group) -> Attempt:
        pause = 0.0
        while not self._stopped:
            try:
                return await self._committer.commit(group, list(self._owed))
            except Unavailable as error:
                group.patient = False
                if pause:
                    self._note_failure(error)
            except Exception as error:
                if not group.doubtful:
                    raise
                # There is no point in waiting, but an earlier try may have landed, and must still be looked up.
                self._refuse_all(group, self._note_failure(error))
            await asyncio.sleep(pause)
            pause = _RETRY_SECONDS
        raise self._stopped.with_traceback(None)

    def _note_failure(self, error: Exception) -> ProxyError:
        if isinstance(error, UnknownKey):
            error.hint = f"nothing more will be signed without that key; {error.hint}"
        elif isinstance(error, Tampered):
            error.hint = error.hint or _STOPPED_HINT
            self._stopped = error
        failure = error if isinstance(error, ProxyError) else StoreError(f"the log cannot be written: {error!r}")
        if self._appender.checkpoint and str(failure) != str(self._failure):
            waiting = isinstance(error, Unavailable) and not self._overdue
            log.error("calls are waiting" if waiting else "calls are refused", reason=str(failure), hint=failure.hint)
        self._failure, self.troubled_at = failure, time.monotonic()
        return failure

    async def _watch_waits(self) -> None:
        if (group := self._committing) is None:
            return
        now, limit = time.monotonic(), self._settings.failover_seconds
        group.waiting_since = group.waiting_since or now
        if (waited := now - group.waiting_since) < self._settings.stall_seconds:
            return
        self._stalled, self.troubled_at = StoreError("a commit is taking too long"), now
        if waited >= limit:
            reason = f"nothing could be committed for {limit:g} s (failover_seconds): {self._failure or self._stalled}"
            self._refuse_all(group, StoreError(reason))

    def _refuse_all(self, group: Group, reason: ProxyError) -> None:
        """Until the group that is being committed is through."""
        if not self._overdue:
            self._overdue = reason
            for queued in self._queue:
                queued.fail(reason)
        if not group.patient and not group.given_up:
            log.error("calls are refused", reason=str(self._overdue))
            group.given_up = InDoubt(str(self._overdue))
            group.fail(group.given_up)
            # Besides saying what happened, it moves the head, after which no earlier attempt can land late.
            waited = time.monotonic() - group.waiting_since if group.waiting_since else 0
            began_us = int((time.time() - waited) * 1e6)
            self._owed[Record(self._system, "outage", members({"since": began_us}))] = None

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
                await self.transact(_try_a_write)

    def _measure_space(self) -> None:
        free, reserve = self._database.free_bytes(), self._settings.reserve_bytes
        if free is None or free >= reserve:
            self._short_of_space = None
        elif not self._short_of_space:
            self._short_of_space = StoreError(f"less than {reserve} bytes of disk are free (reserve_bytes)")
            log.error("new calls are refused", reason=str(self._short_of_space))

    async def _index(self) -> None:
        ours = self._appender.checkpoint
        if ours and ours.size != self._indexed_size and not self.failing:
            await index.catch_up(self._database)
            await self._notes.keep(self._database, ours.size)
            self._indexed_size = ours.size


async def _no_change(_: Change) -> None:
    """Going through the queue is itself the check of the head."""


async def _try_a_write(change: Change) -> None:
    """A write that changes nothing still shows whether the store works."""
    change.execute("UPDATE head SET settled = settled + 1 WHERE {newest}")
    change.execute("UPDATE head SET settled = settled - 1 WHERE {newest}")
