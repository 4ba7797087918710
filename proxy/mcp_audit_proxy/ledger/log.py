"""A store that is ready to be written, with its tables up to date."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from mcp_audit_proxy.ledger.board import Board
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.folder import Folder, NotRecovered, open_folder
from mcp_audit_proxy.ledger.group import Change
from mcp_audit_proxy.ledger.namespaces import Namespaces, load_system
from mcp_audit_proxy.ledger.record import Payload, Record, erased_by, members, open_payload
from mcp_audit_proxy.ledger.vouching import authentic_leaves
from mcp_audit_proxy.ledger.writer import Ledger
from mcp_audit_proxy.plugin import Migrations
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store import schema


@dataclass(frozen=True)
class Log(Folder):
    namespaces: Namespaces
    ledger: Ledger
    board: Board | None

    async def vouched(self, kind: str, ns: str | None, **fields: str) -> list[dict[str, Any]]:
        return await authentic_leaves(self.database, self.namespaces.system, kind, ns, **fields)

    async def open(self, leaf: Mapping[str, Any], sealed: object) -> Payload | None:
        """None if it was erased. Raises Tampered unless it is what the leaf commits to."""
        return (
            None if erased_by(sealed) is not None else open_payload(await self.namespaces.get(leaf["ns"]), leaf, sealed)
        )


@asynccontextmanager
async def open_log(
    settings: Settings, plugins: Mapping[str, Migrations], *, create: bool = False
) -> AsyncIterator[Log]:
    async with open_folder(settings, create=create) as folder, AsyncExitStack() as stack:
        database, keys, outside = folder.database, folder.keys, folder.outside
        parts = {"core": schema.CORE, **plugins}
        found = await schema.versions(database)
        schema.require_known(found, parts)
        system = await load_system(database, keys)
        ledger = Ledger(database, keys, system, outside, settings)
        stack.push_async_callback(ledger.close)
        if await folder.awaits_recovery():
            ledger.stop(NotRecovered())
        if board := Board(database.board, system) if database.board else None:
            stack.push_async_callback(board.close)
        log = Log(database, keys, outside, Namespaces(database, keys, system), ledger, board)
        if any(found.get(part, 0) < len(migrations) for part, migrations in parts.items()):
            await ledger.transact(partial(_migrate, log, parts), patient=True)
        ledger.fences.stored = True
        yield log


async def namespace_named(log: Log, name: str, maker: Mapping[str, Any]) -> Namespace:
    """Find a namespace, or make it. `maker` goes on the record of a new one."""
    found = await log.namespaces.find(name)
    return found or await log.ledger.transact(lambda change: log.namespaces.ensure(change, name, maker))


async def _migrate(log: Log, parts: Mapping[str, Migrations], change: Change) -> None:
    found = await schema.versions(change)
    for part, migrations in parts.items():
        if (version := found.get(part, 0)) < len(migrations):
            change.writes += schema.upgrade(part, migrations, version)
            fields = members({"part": part, "version": len(migrations)})
            change.records.append(Record(log.namespaces.system, "migration", fields))
