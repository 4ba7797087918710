"""SQLite in WAL mode with a sync on every commit. No query runs on the event loop."""

import asyncio
import functools
import os
import queue
import shutil
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import apsw
import orjson

from mcp_audit_proxy.errors import StoreError
from mcp_audit_proxy.store.activity import ALL_DERIVED
from mcp_audit_proxy.store.database import Rejected, Rows, Snapshot, Statement, Write, Writer
from mcp_audit_proxy.store.pool import Pool

T = TypeVar("T")

# Keeps the number of distinct statements small enough for them all to stay prepared.
_ROWS_PER_INSERT = 64
_REFUSALS = (apsw.SQLError, apsw.ConstraintError, apsw.MismatchError, apsw.TooBigError, UnicodeError)
# Records fill these to nine tenths, and those of 4 kB to three quarters. Larger ones slow a lone client's commits.
_PAGE_BYTES = 8192
_COPY_PAGES, _RESTART_PAGES = 250, 2000
_LOCK_WAIT_SECONDS, _COPIER_WAIT_SECONDS, _PURGE_SECONDS = 5.0, 0.1, 20
_LOCK_RETRY_SECONDS = 0.0005
_SETUP = f"""
    PRAGMA page_size = {_PAGE_BYTES};
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA journal_size_limit = 67108864;
    PRAGMA trusted_schema = OFF;
    PRAGMA temp_store = MEMORY;
"""
_WORDS = {
    "blob": "BLOB",
    "row_key": "INTEGER PRIMARY KEY",
    "clustered": "WITHOUT ROWID",
    "leaf": "CAST(leaf AS TEXT)",
    "in_order": "",
    "once": "",
    "one_of": "IN (SELECT value FROM json_each(?))",
    "newest": "TRUE",
}


@functools.lru_cache(maxsize=512)
def _render(sql: str) -> str:
    return sql.format_map(_WORDS)


class _Connection:
    """A connection and the one thread that uses it. Jobs run in the order given."""

    def __init__(self, path: Path, setup: Statement = ("", ()), wait_seconds: float = _LOCK_WAIT_SECONDS) -> None:
        self._path = path
        self._wait_seconds = wait_seconds
        self._setup = setup
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._db: apsw.Connection | None = None
        self._waiting_since = 0.0
        self.wal_pages = 0
        threading.Thread(target=self._work, name="sqlite", daemon=True).start()

    def call(self, job: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        future = self._loop.create_future()
        self._jobs.put((future, job, arguments))
        return future

    async def fetch(self, sql: str, *params: Any) -> list[Any]:
        return await self.call(_fetch, sql, params)

    async def batches(self, sql: str, size: int) -> AsyncIterator[list[Any]]:
        cursor = await self.call(_execute, sql, ())
        while rows := await self.call(lambda _: list(islice(cursor, size))):
            yield rows

    async def run(self, writes: Sequence[Write], guard: Statement | None = None) -> None:
        await self.call(_run, [*writes, guard] if guard else writes)

    async def close(self) -> None:
        closed = self.call(apsw.Connection.close) if self._db else None
        self._jobs.put(None)
        if closed:
            await closed

    def _work(self) -> None:
        while item := self._jobs.get():
            future, job, arguments = item
            result: Any = None
            failure: Exception | None = None
            try:
                result = job(self._db or self._connect(), *arguments)
            except (apsw.Error, UnicodeError) as error:
                kind = Rejected if isinstance(error, _REFUSALS) else StoreError
                failure = kind(f"{self._path}: {error}", _hint(self._path, error))
            except Exception as error:  # noqa: BLE001 - raised again by whoever awaits the job
                failure = error
            self._loop.call_soon_threadsafe(_settle, future, result, failure)
            del item, arguments, result

    def _connect(self) -> apsw.Connection:
        db = apsw.Connection(str(self._path), apsw.SQLITE_OPEN_READWRITE, statementcachesize=256)
        db.set_busy_handler(self._wait_for_lock)
        # We define no triggers or views, so any that exist were planted.
        db.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, 0)
        db.config(apsw.SQLITE_DBCONFIG_ENABLE_VIEW, 0)
        db.execute(_SETUP).fetchall()
        db.execute(*self._setup).fetchall()
        db.set_wal_hook(self._wal_grew)
        self._db = db
        return db

    def _wal_grew(self, db: apsw.Connection, _: str, pages: int) -> int:
        self.wal_pages = pages
        if pages >= _RESTART_PAGES:
            # The WAL starts again from its beginning only if a commit finds all of it copied.
            _copy_back(db)
        return apsw.SQLITE_OK

    def _wait_for_lock(self, tries: int) -> bool:
        # SQLite's own back-off grows to 100 ms, and then rarely meets the gap between a busy writer's commits.
        if tries == 0:
            self._waiting_since = time.monotonic()
        time.sleep(_LOCK_RETRY_SECONDS)
        return time.monotonic() - self._waiting_since < self._wait_seconds


def _hint(path: Path, error: Exception) -> str | None:
    if isinstance(error, apsw.CantOpenError | apsw.ReadOnlyError):
        return "SQLite writes beside a database even to read it; copy a read-only folder to where it can"
    if path.name.endswith("-index"):
        return "stop every proxy and delete this file; it is made again from the log"
    if isinstance(error, apsw.CorruptError | apsw.NotADBError):
        return f"it may be only {path.name}-index: stop every proxy and delete that, and it is made again from the log"
    return None


def _settle(future: asyncio.Future[Any], result: object, failure: Exception | None) -> None:
    if future.cancelled():
        return
    if failure is None:
        future.set_result(result)
    else:
        future.set_exception(failure)


def _fetch(db: apsw.Connection, sql: str, params: Sequence[Any] = ()) -> list[Any]:
    return _execute(db, sql, params).fetchall()


def _execute(db: apsw.Connection, sql: str, params: Sequence[Any]) -> apsw.Cursor:
    if "{one_of}" in sql:
        params = [orjson.dumps(param).decode() if type(param) is list else param for param in params]
    return db.execute(_render(sql), params)


def _run(db: apsw.Connection, writes: Sequence[Write]) -> None:
    _require_transaction(db)
    for write in writes:
        if not isinstance(write, Rows):
            _execute(db, *write)
            continue
        table, width, values, suffix = write
        row, step = f"({'?,' * (width - 1)}?)", _ROWS_PER_INSERT * width
        for start in range(0, len(values), step):
            part = values[start : start + step]
            db.execute(f"INSERT INTO {table} VALUES {row}{f',{row}' * (len(part) // width - 1)} {suffix}", part)


def _commit(db: apsw.Connection) -> None:
    _require_transaction(db)
    db.execute("COMMIT")


def _require_transaction(db: apsw.Connection) -> None:
    # A full disk makes SQLite abandon the whole transaction, not only the failed statement.
    if not db.in_transaction:
        raise apsw.AbortError("the transaction was rolled back")


def _prepare_index(db: apsw.Connection) -> None:
    existing = [name for (name,) in _fetch(db, "SELECT name FROM main.sqlite_schema")]
    if missing := [sql for derived in ALL_DERIVED for sql in derived.creation(existing)]:
        # Another process may be doing the same.
        with suppress(apsw.SQLError):
            _fetch(db, f"PRAGMA main.journal_mode = WAL; BEGIN; {'; '.join(missing)}; COMMIT")
        _roll_back(db)


def _copy_back(db: apsw.Connection) -> None:
    """The WAL is already durable, so a failure here loses nothing, and a later try makes up for it."""
    with suppress(apsw.Error):
        db.wal_checkpoint("main")


def _empty_journal(db: apsw.Connection) -> bool:
    """It keeps writers out while it waits for readers, so it waits only briefly."""
    try:
        db.wal_checkpoint("main")
        db.wal_checkpoint("main", apsw.SQLITE_CHECKPOINT_TRUNCATE)
    except apsw.BusyError:
        return False
    return True


def _roll_back(db: apsw.Connection) -> None:
    if db.in_transaction:
        db.execute("ROLLBACK")


def _commit_if(db: apsw.Connection, guard: Statement, writes: Sequence[Write]) -> bool:
    try:
        # The guard is a write, so it takes the lock, and only on the file that it writes to.
        db.execute(f"BEGIN; {_render(guard[0])}", guard[1])
        if not db.changes():
            return False
        _run(db, writes)
        db.execute("COMMIT")
        return True
    finally:
        _roll_back(db)


class SqliteDatabase:
    """One connection writes; a few more, opened on demand, read beside it.

    SQLite has one write lock to a file, so the query index is kept in a file of its own.
    """

    board = None
    outage = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = _Connection(path)
        self._write_lock = asyncio.Lock()
        self._readers = Pool(lambda: _Connection(path, ("ATTACH ? AS derived", (str(self._index_path),))))
        self._files: dict[Path, int] = {}
        self._index_path = Path(f"{path}-index")
        self._indexer = _Connection(self._index_path, ("PRAGMA synchronous = NORMAL; ATTACH ? AS log", (str(path),)))
        self._copier = _Connection(path, wait_seconds=_COPIER_WAIT_SECONDS)
        self._copying: asyncio.Future[None] | None = None
        self._copied_pages = 0

    @classmethod
    async def open(cls, path: Path) -> "SqliteDatabase":
        """Open or create the file. Processes must take turns at this."""
        database = cls(path)
        try:
            for file in (path, database._index_path):
                if not file.exists():
                    os.close(os.open(file, os.O_CREAT, 0o600))
            await database._writer.fetch("PRAGMA journal_mode = WAL; SELECT count(*) FROM sqlite_schema")
            await database._indexer.call(_prepare_index)
        except (StoreError, OSError):
            await database.close()
            raise
        database._files = {file: file.stat().st_ino for file in (path, Path(f"{path}-wal")) if file.exists()}
        return database

    async def fetch(self, sql: str, *params: Any) -> list[Any]:
        async with self._readers.lend() as reader:
            return await reader.fetch(sql, *params)

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Snapshot]:
        async with self._readers.lend(snapshot=True) as reader:
            try:
                # The index first, so that it is never ahead of the log.
                await reader.fetch("BEGIN; SELECT count(*) FROM indexed; SELECT count(*) FROM sqlite_schema")
                yield reader
            finally:
                await reader.call(_roll_back)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Writer]:
        async with self._write_lock:
            try:
                await self._writer.fetch("BEGIN IMMEDIATE")
                yield self._writer
                await self._writer.call(_commit)
            except BaseException:
                await self._writer.call(_roll_back)
                raise
        self._copy_back_if_due()

    creation = transaction

    async def commit_if(self, guard: Statement, inserts: Sequence[Rows]) -> bool:
        async with self._write_lock:
            committed = await self._writer.call(_commit_if, guard, inserts)
        self._copy_back_if_due()
        return committed

    def _copy_back_if_due(self) -> None:
        """Copy the WAL into the database beside the writer, which is then left only the last few pages."""
        pages = self._writer.wal_pages
        if pages - self._copied_pages >= _COPY_PAGES and (not self._copying or self._copying.done()):
            self._copying = self._copier.call(_copy_back)
            self._copied_pages = pages
        self._copied_pages = min(pages, self._copied_pages)

    async def commit_index(self, guard: Statement, statements: Sequence[Statement]) -> bool:
        return await self._indexer.call(_commit_if, guard, statements)

    async def purge(self) -> bool:
        """Deleted bytes are overwritten in the database, but its journal keeps old pages until it is emptied."""
        deadline = time.monotonic() + _PURGE_SECONDS
        while not await self._copier.call(_empty_journal):
            if time.monotonic() > deadline:
                raise StoreError(
                    f"erased bytes are still in {self._path.name}-wal, because another process reads an older state",
                    "a `verify`, `export` or `backup` may be under way",
                )
            await asyncio.sleep(0.1)
        return True

    async def tables(self) -> set[str]:
        return {name for (name,) in await self.fetch("SELECT name FROM sqlite_schema WHERE type = 'table'")}

    async def damage(self) -> str | None:
        hiding = "SELECT name FROM main.sqlite_schema WHERE lower(name) {one_of}"
        for (name,) in await self.fetch(hiding, [name for derived in ALL_DERIVED for name in derived.names]):
            return f'"{name}" hides a table of the query index'
        [(verdict,)] = await self.fetch("PRAGMA integrity_check(1)")
        return None if verdict == "ok" else str(verdict)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    def check_in_place(self) -> None:
        for file, inode in self._files.items():
            if not file.exists() or file.stat().st_ino != inode:
                raise StoreError(f"{file} was deleted or replaced while in use", "restart the proxy")

    async def close(self) -> None:
        for connection in (*self._readers.connections, self._indexer, self._copier, self._writer):
            await connection.close()
