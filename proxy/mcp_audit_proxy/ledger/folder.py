"""Opens a store and its keys. Keys, tables and record 0 are made once, however many processes start together."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from mcp_audit_proxy.errors import ProxyError, StoreError, Tampered
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.appender import Appender
from mcp_audit_proxy.ledger.keys import Keys, add_keys, keys_exist
from mcp_audit_proxy.ledger.namespaces import SYSTEM, new_namespace
from mcp_audit_proxy.ledger.outside import CheckpointFile
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store import schema
from mcp_audit_proxy.store.database import Database, Rejected, Rows
from mcp_audit_proxy.store.sqlite import SqliteDatabase

DATABASE_FILE, MOVED_FILE, CHECKPOINTS = "audit.db", "audit.db.moved", "checkpoints"
RESTORED = "restored"
"""An empty table, there from `restore` until `recover`."""
_LOCK_WAIT_SECONDS = 60


class NoLog(ProxyError):
    pass


class NotRecovered(StoreError):
    def __init__(self) -> None:
        super().__init__("the store was restored, and may have been longer", "run `mcp-audit-proxy recover`")


@dataclass(frozen=True)
class Folder:
    """A store as it was found, with nothing in it trusted or changed."""

    database: Database
    keys: Keys
    outside: CheckpointFile

    async def awaits_recovery(self) -> bool:
        return RESTORED in await self.database.tables()


async def open_database(settings: Settings) -> Database:
    if not settings.database_url:
        return await SqliteDatabase.open(settings.home / DATABASE_FILE)
    from mcp_audit_proxy.store.postgres import PostgresDatabase

    return await PostgresDatabase.open(settings)


def place_of(settings: Settings) -> str:
    return f'the schema "{settings.database_schema}"' if settings.database_url else str(settings.home)


@asynccontextmanager
async def open_folder(settings: Settings, *, create: bool = False) -> AsyncIterator[Folder]:
    home, local, create = settings.home, not settings.database_url, create and not settings.require_log
    if local and not create and not (home / DATABASE_FILE).exists() and not (home / CHECKPOINTS).exists():
        raise _no_log(settings)
    if (not local or settings.keys_dir) and not keys_exist(settings.keys_folder):
        hint = "for a new log, run `mcp-audit-proxy key generate` once, and give every replica that folder as keys_dir"
        raise ProxyError(f"there are no keys in {settings.keys_folder}", hint)
    async with AsyncExitStack() as stack:
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            async with _turn_at(home) if local else nullcontext():
                if local:
                    _prepare_home(home, create=create)
                database = await open_database(settings)
                stack.push_async_callback(database.close)
                empty = await is_empty(database)
                if empty and create and not keys_exist(settings.keys_folder):
                    add_keys(settings.keys_folder)
                keys = Keys(settings.keys_folder)
                folder = Folder(database, keys, CheckpointFile(home / CHECKPOINTS, keys))
                if empty:
                    _require_no_earlier_log(settings, folder)
                    if not create:
                        raise _no_log(settings)
                    await _begin_log(folder)
                await _set_aside_an_earlier_origin(folder)
        except OSError as error:
            raise StoreError(f"cannot use the data folder {home}: {error}", "set MCP_AUDIT_HOME") from None
        yield folder


async def is_empty(database: Database) -> bool:
    return not await database.tables() & set(schema.tables_of(schema.CORE))


def _no_log(settings: Settings) -> NoLog:
    setting = "MCP_AUDIT_DATABASE_SCHEMA" if settings.database_url else "MCP_AUDIT_HOME"
    way = "require_log forbids a new one; restore it" if settings.require_log else "start one with `serve`"
    return NoLog(f"there is no log in {place_of(settings)}", f"{way}, or set {setting}")


def _turn_at(home: Path) -> AbstractAsyncContextManager[object]:
    """Processes take turns only at making a folder. The checkpoint is the last thing made."""
    if (home / CHECKPOINTS / "latest").exists() and (home / f"{DATABASE_FILE}-index").exists():
        return nullcontext()
    from filelock import AsyncFileLock

    return AsyncFileLock(home / ".lock", timeout=_LOCK_WAIT_SECONDS)


def _prepare_home(home: Path, *, create: bool) -> None:
    """An empty database beside a checkpoint is a log that vanished, not a new one."""
    if (path := home / DATABASE_FILE).exists() and path.stat().st_size:
        return
    if (home / MOVED_FILE).exists():
        raise ProxyError(f"the log in {home} was moved to PostgreSQL", "set MCP_AUDIT_DATABASE_URL")
    if (home / CHECKPOINTS / "latest").exists():
        raise Tampered(
            f"{path} is gone, but its checkpoint is still in {home / CHECKPOINTS}",
            0,
            "set MCP_AUDIT_DATABASE_URL if this is a replica's folder; otherwise `restore` a backup, "
            "or keep this data folder as evidence and start a new one",
        )
    if create:
        home.chmod(0o700)


def _require_no_earlier_log(settings: Settings, folder: Folder) -> None:
    if settings.database_url and (settings.home / DATABASE_FILE).exists():
        hint = "run `mcp-audit-proxy move` to take it along, or use another MCP_AUDIT_HOME and new keys"
        raise ProxyError(f"{place_of(settings)} is empty, and {settings.home} holds a log in SQLite", hint)
    if folder.outside.peek():
        raise Tampered(f"the database is empty, but {folder.outside.path} shows that it held a log", 0)


async def _begin_log(folder: Folder) -> None:
    key = folder.keys.signing[-1].verifier
    system, sealed = new_namespace(folder.keys.wrapping[-1], SYSTEM)
    append = Appender(folder.keys, system, None).prepare(
        [
            Record(system, "genesis", members({"origin": key.origin, "key": str(key)})),
            Record(system, "migration", members({"part": "core", "version": len(schema.CORE)})),
        ]
    )
    namespace = Rows.of("namespaces", [(SYSTEM, system.blind(SYSTEM), sealed)])
    try:
        async with folder.database.creation() as writer:
            await writer.run([*schema.upgrade("core", schema.CORE, 0), namespace, *append.inserts], append.guard)
    except Rejected:
        # Unless another replica was quicker.
        if await is_empty(folder.database):
            raise
    else:
        folder.outside.replace(append.extension.checkpoint, None)


async def _set_aside_an_earlier_origin(folder: Folder) -> None:
    """After `recover`, each replica's own checkpoint still covers the records that were lost."""
    if len({key.origin for key in folder.keys.verifiers}) == 1:
        return
    # Whoever goes on to use the store will meet the same fault, and can say more about it.
    with suppress(Tampered):
        own, stored = folder.outside.peek(), await proofs.stored_checkpoint(folder.database, folder.keys)
        if own and own.key.origin != stored.key.origin and folder.keys.age(own) > folder.keys.age(stored):
            folder.outside.set_aside(own)
