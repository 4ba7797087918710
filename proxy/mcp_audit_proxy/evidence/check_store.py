"""Checks a store: the log against its key, and every table against the log."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mcp_audit_proxy.errors import ProxyError, StoreError, Tampered
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.check_tables import CoreTables
from mcp_audit_proxy.evidence.export import Progress
from mcp_audit_proxy.ledger.checkpoint import VerifierKey, claims_of
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.folder import Folder
from mcp_audit_proxy.ledger.head import LEAF_MAC, chains_mac, chains_sum
from mcp_audit_proxy.ledger.keys import UnknownKey
from mcp_audit_proxy.ledger.merkle import leaf_hash
from mcp_audit_proxy.ledger.namespaces import SYSTEM, load_namespace, load_system
from mcp_audit_proxy.ledger.record import TOMBSTONE_BYTES, erased_by, open_salted
from mcp_audit_proxy.ledger.verifier import Anchorage, Verdict, Verifier
from mcp_audit_proxy.plugin import Checker, Migrations, Plugin, Reader, Stored
from mcp_audit_proxy.store import activity, index, schema
from mcp_audit_proxy.store.database import Database

_RECORDS = f"SELECT idx, leaf, mac, {scan.SMALL_SEALED} FROM records WHERE idx >= ?"


async def check_store(
    folder: Folder,
    key: VerifierKey | None,
    kept: Mapping[str, bytes],
    plugins: Sequence[Plugin],
    progress: Progress,
    anchorage: Anchorage | None = None,
    *,
    against_own: bool = True,
) -> Verdict:
    """Raises Tampered, or ProxyError if the store cannot be checked. Changes nothing.

    It trusts `key`, or else the folder's own. `kept` has the notes of checkpoints from elsewhere.
    """
    database, outside = folder.database, dict(kept)
    # Read before the snapshot is taken, so that a running proxy cannot have moved it past that.
    if own := against_own and folder.outside.peek():
        outside[str(folder.outside.path)] = own.note
    tables = await database.tables()
    _require_tables(tables, schema.CORE[:1])
    trusted = [key] if key else folder.keys.verifiers
    await _require_newest_keys(folder, trusted)
    # The database does this by itself, on another core.
    index_check = asyncio.create_task(_check_index(database))
    try:
        async with database.snapshot() as reader:
            walk = _Walk(
                folder,
                reader,
                Verifier(trusted, outside, anchorage, payloads=True),
                {plugin.name: plugin.checker() for plugin in plugins},
            )
            await walk.read_records(progress)
            verdict = walk.verifier.finish(
                await _stored_note(reader), {}, walk.verifier.tree.size - walk.verifier.coverage.count
            )
            parts = schema.parts_of(plugins)
            schema.require_known(walk.core.versions, parts)
            await walk.check_head_tables()
            _require_tables(tables, schema.CORE[: walk.core.versions["core"]])
            await walk.load_namespaces()
            await walk.core.finish(reader, tables, walk.namespaces)
            for name, checker in walk.checkers.items():
                if version := walk.core.versions.get(name):
                    _require_tables(tables, parts[name][:version])
                    await checker.finish(reader, Stored(tables, walk.namespaces))
        if failure := await index_check:
            raise failure
        return verdict
    finally:
        await asyncio.wait([index_check])


async def origins_of(folder: Folder) -> tuple[str, str] | None:
    """Where the store says that it begins and ends, which is where to look for its anchors."""
    with suppress(Tampered, StoreError, ValueError, KeyError, TypeError):
        [(genesis, note)] = await folder.database.fetch("SELECT leaf, checkpoint FROM records, head WHERE idx = 0")
        return str(scan.read_leaf(0, genesis)["origin"]), claims_of(bytes(note))[0]
    return None


async def _stored_note(reader: Reader) -> object:
    rows = await reader.fetch("SELECT checkpoint FROM head")
    return rows[0][0] if len(rows) == 1 else None


async def _require_newest_keys(folder: Folder, trusted: Sequence[VerifierKey]) -> None:
    """A folder that has missed a rotation cannot check the payloads. That is so only if the leaves say so."""
    try:
        await load_system(folder.database, folder.keys)
    except UnknownKey:
        verifier = Verifier(trusted, {})
        async with folder.database.snapshot() as reader:
            async for page in scan.pages(reader, "SELECT idx, leaf FROM records WHERE idx >= ?", scan.LOWEST_INDEX):
                for idx, text in page:
                    verifier.add(idx, text)
            verifier.finish(await _stored_note(reader), {}, 0)
        raise ProxyError(
            f"the keys were rotated, and {folder.keys.folder} lacks the new ones", "copy them there"
        ) from None
    except Tampered:
        # The walk over the records says more.
        return


def _require_tables(tables: set[str], migrations: Migrations) -> None:
    for name in schema.tables_of(migrations):
        if name not in tables:
            raise Tampered(f'the table "{name}" is gone', 0 if name == "records" else None)


async def _check_index(database: Database) -> Tampered | StoreError | None:
    try:
        async with database.snapshot() as reader:
            for derived in activity.ALL_DERIVED:
                if len(await reader.fetch(f"SELECT size FROM {derived.mark}")) != 1:
                    return Tampered(f'the table "{derived.mark}" was altered')
            indexed, _ = await index.extent(reader)
            # An index that does not fit this log is made again before any query reads it.
            if indexed and (mismatch := await index.first_mismatch(reader, indexed)):
                return Tampered(f'its row in the table "{mismatch[0]}" does not match its leaf', mismatch[1])
            if not await activity.is_sound(reader, indexed):
                return Tampered('the table "activity" does not match the leaves')
        if damage := await database.damage():
            return Tampered(f"the database's own structures are damaged: {damage}")
    except StoreError as error:
        return error
    return None


class _Walk:
    """One pass over the records."""

    def __init__(self, folder: Folder, reader: Reader, verifier: Verifier, checkers: Mapping[str, Checker]) -> None:
        self._keys = folder.keys
        self._reader = reader
        self.verifier = verifier
        self.checkers = checkers
        self.core = CoreTables()
        self.namespaces: dict[str, Namespace] = {}
        self._settled: Any = None
        self._settled_chains: dict[str, tuple[int, bytes]] = {}

    async def read_records(self, progress: Progress) -> None:
        reader, verifier, namespaces = self._reader, self.verifier, self.namespaces
        [(self._settled, last)] = await reader.fetch("SELECT max(settled), (SELECT max(idx) FROM records) FROM head")
        system = await self._namespace(SYSTEM, 0)
        async for page in scan.pages(reader, _RECORDS, scan.LOWEST_INDEX):
            async for rows in scan.with_payloads(reader, page):
                for idx, text, mac, sealed, size in rows:
                    leaf = self._add(system, idx, text, mac)
                    if leaf["v"] != 1:
                        continue
                    # 6. Each payload is there, and matches its digest.
                    if size == TOMBSTONE_BYTES or "erased" in leaf:
                        verifier.coverage.missing(leaf, erased_by(sealed))
                    else:
                        open_salted(namespaces.get(leaf["ns"]) or await self._namespace(leaf["ns"], idx), leaf, sealed)
                    if (kind := leaf["kind"]) != "request" and kind != "result":
                        (self.checkers.get(kind.partition(".")[0]) or self.core).see(leaf)
                    if idx + 1 == self._settled:
                        self._settled_chains = dict(verifier.chains)
            progress(page[-1][0], last)

    def _add(self, system: Namespace, idx: int, text: Any, mac: object) -> dict[str, Any]:
        """The MAC says which of two records that disagree is the forged one."""
        try:
            leaf = self.verifier.add(idx, text)
        except Tampered as error:
            if (error.index or 0) < idx == self.verifier.tree.size and mac != system.mac(LEAF_MAC + leaf_hash(text)):
                raise Tampered("it is not the record that was written", idx) from None
            raise
        if mac != system.mac(LEAF_MAC + self.verifier.hash):
            raise Tampered("it is not the record that was written", idx)
        return leaf

    async def load_namespaces(self) -> None:
        """Those that are left with no payload, as when their erasure was cut short."""
        for namespace_id, idx in self.core.namespaces.items():
            if namespace_id not in self.namespaces:
                await self._namespace(namespace_id, idx)

    async def _namespace(self, namespace_id: str, idx: int) -> Namespace:
        try:
            self.namespaces[namespace_id] = await load_namespace(self._reader, self._keys, namespace_id)
        except Tampered as error:
            raise Tampered(str(error), idx) from None
        return self.namespaces[namespace_id]

    async def check_head_tables(self) -> None:
        system, reader = self.namespaces[SYSTEM], self._reader
        due = {(level, position): hashed for level, position, hashed in self.verifier.tree.nodes}
        for level, position, hashed in await reader.fetch("SELECT level, position, hash FROM nodes"):
            if due.get((level, position), True) == hashed:
                del due[level, position]
            elif (level, position) not in due:
                raise Tampered('the table "nodes" has a row that belongs to no records')
        for level, position in sorted(due):
            raise Tampered("the stored hash of the subtree that begins here is wrong or missing", position << level)
        [(mac,)] = await reader.fetch("SELECT chains_mac FROM head")
        chains = {ns: hashed for ns, (_, hashed) in self._settled_chains.items()}
        if not chains or mac != chains_mac(system, self._settled, chains_sum(system, chains)):
            raise Tampered('the table "head" was altered')
        stored = dict(await reader.fetch("SELECT ns, last FROM chains"))
        for ns, (idx, hashed) in self._settled_chains.items():
            if stored.pop(ns, None) != hashed:
                raise Tampered('the table "chains" does not name it as the last of its chain', idx)
        if stored:
            raise Tampered('the table "chains" has a row that belongs to no namespace')
