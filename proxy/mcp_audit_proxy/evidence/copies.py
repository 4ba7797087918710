"""Copies a store, row for row, between either kind of database: to back it up, restore it or move it."""

import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from msgspec.structs import replace

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.check_store import check_store
from mcp_audit_proxy.evidence.export import Progress
from mcp_audit_proxy.files import replace_file, sync_folder
from mcp_audit_proxy.gateway.orphans import living_writers
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.folder import (
    CHECKPOINTS,
    DATABASE_FILE,
    MOVED_FILE,
    RESTORED,
    Folder,
    is_empty,
    open_database,
    open_folder,
    place_of,
)
from mcp_audit_proxy.ledger.keys import SIGNING, WRAPPING, UnknownKey, keys_exist
from mcp_audit_proxy.ledger.namespaces import load_system
from mcp_audit_proxy.ledger.notes import copy_notes
from mcp_audit_proxy.ledger.verifier import Verdict
from mcp_audit_proxy.plugin import Plugin
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store import index, schema
from mcp_audit_proxy.store.database import Database, Rows

_RECORDS = f"SELECT idx, leaf, mac, {scan.SMALL_SEALED} FROM records WHERE idx >= ?"
_ROWS_AT_ONCE = 500


async def back_up(
    settings: Settings, target: Path, plugins: Sequence[Plugin], progress: Progress, *, keys: bool
) -> Verdict:
    """Make `target` a data folder with the store as it is now. One that fails to verify is still kept."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ProxyError(f"{target} is there already", "name a new folder")
    async with open_folder(settings) as source:
        own = source.outside.peek()
        target.parent.mkdir(parents=True, exist_ok=True)
        with _draft_beside(target) as draft:
            await _copy_to_file(source.database, draft, plugins, _half(progress, 0))
            copy_notes(settings.home / CHECKPOINTS, draft / CHECKPOINTS)
            if keys:
                _copy_keys(source.keys.folder, draft / "keys")
            draft.replace(target)
            sync_folder(target.parent)
    async with open_folder(Settings(home=target, keys_dir=settings.keys_folder)) as copy:
        kept = {str(source.outside.path): own.note} if own else {}
        verdict = await check_store(copy, None, kept, plugins, _half(progress, 1))
        copy.outside.replace(await proofs.stored_checkpoint(copy.database, copy.keys), None)
        return verdict


async def restore(settings: Settings, backup: Path, plugins: Sequence[Plugin], progress: Progress) -> Verdict:
    """Fill an empty store from a backup that verifies."""
    home = settings.home
    if not settings.database_url and (home / DATABASE_FILE).exists():
        raise ProxyError(f"{home} holds a database", f"stop the proxy, and move {DATABASE_FILE}* out of the way")
    keys = settings.keys_folder if keys_exist(settings.keys_folder) else backup / "keys"
    if not (backup / DATABASE_FILE).exists():
        raise ProxyError(f"{backup} is not a backup", "name a folder that `mcp-audit-proxy backup` made")
    async with open_folder(Settings(home=backup, keys_dir=keys)) as source:
        try:
            await proofs.stored_checkpoint(source.database, source.keys)
        except UnknownKey as error:
            error.hint = f"if you trust the backup's own keys, put their lines ahead of those in the files in {keys}"
            raise
        verdict = await check_store(source, None, {}, plugins, _half(progress, 0))
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if keys != settings.keys_folder:
            _copy_keys(keys, settings.keys_folder)
        copy_notes(backup / CHECKPOINTS, home / CHECKPOINTS)
        if settings.database_url:
            async with _opened(settings) as database:
                await _require_empty(database, settings)
                await _copy(source.database, database, plugins, _half(progress, 1), restoring=True)
            return verdict
        with _draft_beside(home / DATABASE_FILE) as draft:
            await _copy_to_file(source.database, draft, plugins, _half(progress, 1), restoring=True)
            # A journal left from the old database would be played into this one.
            for stale in home.glob(f"{DATABASE_FILE}-*"):
                stale.unlink()
            (draft / DATABASE_FILE).replace(home / DATABASE_FILE)
            sync_folder(home)
    return verdict


async def move(settings: Settings, plugins: Sequence[Plugin], progress: Progress) -> Verdict:
    """Move the data folder's SQLite store to PostgreSQL. If it is cut short, it can be run again."""
    if not settings.database_url:
        raise ProxyError("there is nowhere to move the store to", "set MCP_AUDIT_DATABASE_URL")
    if (settings.home / DATABASE_FILE).exists() or not (settings.home / MOVED_FILE).exists():
        async with open_folder(replace(settings, database_url=None)) as source, _opened(settings) as target:
            if "moved_head" not in await source.database.tables():
                await check_store(source, None, {}, plugins, _half(_half(progress, 0), 0))
                await _take_over(source, target, settings, plugins, _half(_half(progress, 0), 1))
    for derived in settings.home.glob(f"{DATABASE_FILE}-index*"):
        derived.unlink()
    for suffix in ("-wal", "-shm", ""):
        if (file := settings.home / f"{DATABASE_FILE}{suffix}").exists():
            file.replace(settings.home / f"{MOVED_FILE}{suffix}")
    async with open_folder(settings) as moved:
        return await check_store(moved, None, {}, plugins, _half(progress, 1))


async def _take_over(
    source: Folder, target: Database, settings: Settings, plugins: Sequence[Plugin], progress: Progress
) -> None:
    if await living_writers(source.database, await load_system(source.database, source.keys)):
        raise ProxyError("a proxy is running on this store", "stop it first; one that was killed counts for 20 s more")
    async with source.database.transaction() as writer:
        head = await proofs.sound_checkpoint(writer, source.keys, source.outside)
        if await is_empty(target) or await target.fetch("SELECT checkpoint FROM head") != [(head.note,)]:
            await _require_empty(target, settings)
            await _copy(source.database, target, plugins, progress)
        # Two stores must not go on from one head, and an idle `wrap` may still have this one open.
        await writer.run([("ALTER TABLE head RENAME TO moved_head", ())])


async def _copy(
    source: Database, target: Database, plugins: Sequence[Plugin], progress: Progress, *, restoring: bool = False
) -> None:
    parts = schema.parts_of(plugins)
    mark = [f"CREATE TABLE {RESTORED} (unused BIGINT)"] * (restoring or RESTORED in await source.tables())
    async with source.snapshot() as reader, target.creation() as writer:
        versions = await schema.versions(reader)
        schema.require_known(versions, parts)
        if unknown := versions.keys() - parts.keys():
            raise ProxyError(f'the store has tables of "{min(unknown)}", which is not installed', "install that plugin")
        steps = [step for part, migrations in parts.items() for step in migrations[: versions.get(part, 0)]]
        await writer.run([(sql, ()) for step in (*steps, mark) for sql in step])
        # Heartbeats are of processes that know only the original.
        for table in set(schema.tables_of(steps)) - {"records", "writers", "leases"}:
            await writer.run([(f"DELETE FROM {table}", ())])
            async for rows in reader.batches(f"SELECT * FROM {table}", _ROWS_AT_ONCE):
                await writer.run([Rows.of(table, rows)])
        [(last,)] = await reader.fetch("SELECT max(idx) FROM records")
        async for page in scan.pages(reader, _RECORDS, scan.LOWEST_INDEX):
            async for rows in scan.with_payloads(reader, page):
                await writer.run([Rows.of("records", [row[:-1] for row in rows])])
            progress(page[-1][0], last)
    if target.board:
        # Replicas share the index, and would otherwise start out without it.
        await index.catch_up(target)


async def _copy_to_file(
    source: Database, folder: Path, plugins: Sequence[Plugin], progress: Progress, *, restoring: bool = False
) -> None:
    async with _opened(Settings(home=folder)) as target:
        await _copy(source, target, plugins, progress, restoring=restoring)
        # Closing would empty the journal too, but says nothing if the disk is too full for that.
        await target.purge()


@asynccontextmanager
async def _opened(settings: Settings) -> AsyncIterator[Database]:
    database = await open_database(settings)
    try:
        yield database
    finally:
        await database.close()


async def _require_empty(database: Database, settings: Settings) -> None:
    if not await is_empty(database):
        raise ProxyError(f"{place_of(settings)} holds a log already", "name another with MCP_AUDIT_DATABASE_SCHEMA")


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    draft = Path(tempfile.mkdtemp(dir=path.parent, prefix=f".{path.name}."))
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy_keys(source: Path, target: Path) -> None:
    target.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in (WRAPPING, SIGNING):
        replace_file(target / name, (source / name).read_bytes())


def _half(progress: Progress, which: int) -> Progress:
    return lambda done, total: progress(which * total + done, 2 * total)
