"""Opens a data folder. Keys, tables and record 0 are made once, however many processes start together."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mcp_audit_proxy.errors import ProxyError, StoreError, Tampered
from mcp_audit_proxy.ledger.appender import Appender
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.keys import Keys, generate_keys, keys_exist, load_keys
from mcp_audit_proxy.ledger.namespaces import SYSTEM, Namespaces, load_namespace, new_namespace
from mcp_audit_proxy.ledger.outside import CheckpointFile
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.ledger.writer import Change, Ledger
from mcp_audit_proxy.plugin import Migrations
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store import schema
from mcp_audit_proxy.store.database import Database
from mcp_audit_proxy.store.sqlite import SqliteDatabase

_LOCK_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Folder:
    """A data folder as it was found, with nothing in it trusted or changed."""

    database: Database
    keys: Keys
    outside: CheckpointFile


@dataclass(frozen=True)
class Log(Folder):
    namespaces: Namespaces
    ledger: Ledger


@asynccontextmanager
async def open_folder(home: Path, *, create: bool = False) -> AsyncIterator[Folder]:
    path = home / "audit.db"
    if not create and not path.exists() and not keys_exist(home / "keys"):
        raise ProxyError(f"there is no log in {home}", "start one with `serve`, or set MCP_AUDIT_HOME")
    async with AsyncExitStack() as stack:
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            async with _turn_at(home):
                _require_database(home, path)
                if create and not path.exists():
                    home.chmod(0o700)
                database = await SqliteDatabase.open(path)
                stack.push_async_callback(database.close)
                empty = create and not await database.tables()
                if empty and not keys_exist(home / "keys"):
                    generate_keys(home / "keys")
                keys = load_keys(home / "keys")
                folder = Folder(database, keys, CheckpointFile(home / "checkpoints", keys.signing.verifier))
                if empty:
                    await _begin_log(folder)
        except OSError as error:
            raise StoreError(f"cannot use the data folder {home}: {error}", "set MCP_AUDIT_HOME") from None
        yield folder


@asynccontextmanager
async def open_log(
    settings: Settings, plugins: Mapping[str, Migrations], *, create: bool = False
) -> AsyncIterator[Log]:
    async with open_folder(settings.home, create=create) as folder:
        database, keys, outside = folder.database, folder.keys, folder.outside
        parts = {"core": schema.CORE, **plugins}
        found = await schema.versions(database)
        schema.require_known(found, parts)
        system = await load_namespace(database, keys.wrapping, SYSTEM)
        ledger = Ledger(database, Appender(keys.signing, system, outside), outside, settings.reserve_bytes)
        log = Log(database, keys, outside, Namespaces(database, keys.wrapping, system), ledger)
        try:
            if any(found.get(part, 0) < len(migrations) for part, migrations in parts.items()):
                await ledger.transact(partial(_migrate, log, parts))
            yield log
        finally:
            await ledger.close()


async def namespace_named(log: Log, name: str, maker: Mapping[str, Any]) -> Namespace:
    """Find a namespace, or make it. `maker` goes on the record of a new one."""
    found = await log.namespaces.find(name)
    return found or await log.ledger.transact(lambda change: log.namespaces.ensure(change, name, maker))


def _turn_at(home: Path) -> AbstractAsyncContextManager[object]:
    """Processes take turns only at making a folder. The checkpoint is the last thing made."""
    if (home / "checkpoints" / "latest").exists() and (home / "audit.db-index").exists():
        return nullcontext()
    from filelock import AsyncFileLock

    return AsyncFileLock(home / ".lock", timeout=_LOCK_WAIT_SECONDS)


def _require_database(home: Path, path: Path) -> None:
    """An empty database beside a checkpoint is a log that vanished, not a new one."""
    if (home / "checkpoints" / "latest").exists() and not (path.exists() and path.stat().st_size):
        raise Tampered(
            f"{path} is gone, but its checkpoint is still in {home / 'checkpoints'}",
            0,
            "restore the database, or keep this data folder as evidence and start a new one",
        )


async def _begin_log(folder: Folder) -> None:
    if folder.outside.peek():
        raise Tampered(f"the database is empty, but {folder.outside.path} shows that it held a log", 0)
    key = folder.keys.signing
    system, sealed = new_namespace(folder.keys.wrapping, SYSTEM)
    appender = Appender(key, system, folder.outside)
    append = appender.prepare(
        [
            Record(system, "genesis", members({"origin": key.verifier.origin, "key": str(key.verifier)})),
            Record(system, "migration", members({"part": "core", "version": len(schema.CORE)})),
        ]
    )
    async with folder.database.transaction() as writer:
        namespace = ("INSERT INTO namespaces VALUES (?, ?, ?)", (SYSTEM, system.blind(SYSTEM), sealed))
        await writer.run([*schema.upgrade("core", schema.CORE, 0), namespace, append.guard, *append.statements])
    append.committed()
    assert appender.checkpoint
    folder.outside.replace(appender.checkpoint, None)


async def _migrate(log: Log, parts: Mapping[str, Migrations], change: Change) -> None:
    found = await schema.versions(change)
    for part, migrations in parts.items():
        if (version := found.get(part, 0)) < len(migrations):
            change.statements += schema.upgrade(part, migrations, version)
            fields = members({"part": part, "version": len(migrations)})
            change.records.append(Record(log.namespaces.system, "migration", fields))
