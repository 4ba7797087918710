"""A szl-recall database: memories, tokens, and audit rows, which are checked as far as its hashes reach."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import groupby, islice
from typing import Any

import apsw
import orjson

from mcp_audit_proxy.access.tokens import add_token, find_token, revoke_token
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.imports.common import Line, Take, Tally, as_predicate, can_be_fact, history, origin
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log, namespace_named
from mcp_audit_proxy.ledger.namespaces import is_name
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.store import index

SYSTEM = "szl-recall"
TABLES = ("memories", "api_tokens", "tool_call_records")
_LEFT_BEHIND = {"eval_scores": "scores of responses", "a2a_tasks": "A2A tasks"}
_FIRST_PREV = sha256(b"\0").hexdigest()
_TYPES = ("fact", "preference", "decision", "procedure")
_KNOWN = """SELECT idx, {leaf} ->> 'row' FROM entries e JOIN records USING (idx)
            WHERE e.idx >= ? AND e.call IS NULL AND e.kind = 'imported' AND e.ns = ?"""


class SzlImport:
    def __init__(self, source: apsw.Connection, tally: Tally, on_row: Callable[[], None]) -> None:
        self._source = source
        self._tally = tally
        self._on_row = on_row
        tables = [name for (name,) in source.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        self._columns = {table: self._columns_of(table) for table in (*TABLES, *_LEFT_BEHIND) if table in tables}
        self.rows = sum(self._count(table) for table in TABLES)

    def _columns_of(self, table: str) -> list[str]:
        return [str(name) for (name,) in self._source.execute("SELECT name FROM pragma_table_info(?)", (table,))]

    def _count(self, table: str) -> int:
        return int(self._source.execute(f"SELECT count(*) FROM {table}").get) if table in self._columns else 0

    def _owner(self, table: str) -> str:
        return "user_id" if "user_id" in self._columns[table] else "namespace"

    def _rows(self, table: str, name: str, rest: str = "ORDER BY rowid") -> Iterator[dict[str, Any]]:
        if table in self._columns:
            for row in self._source.execute(f"SELECT * FROM {table} WHERE {self._owner(table)} = ? {rest}", (name,)):
                self._on_row()
                yield dict(zip(self._columns[table], row, strict=True))

    async def run(self, log: Log, take: Take, scopes: Sequence[str], who: Mapping[str, Any]) -> None:
        owners: Counter[Any] = Counter()
        for table in self._columns.keys() & TABLES:
            owners.update(dict(self._source.execute(f"SELECT {self._owner(table)}, count(*) FROM {table} GROUP BY 1")))
        for name, rows in sorted(owners.items(), key=str):
            if not isinstance(name, str) or not is_name(name):
                self._tally.skipped["rows whose namespace is empty or too long"] += rows
                continue
            if await self._was_erased(log, name):
                self._tally.skipped["rows of a namespace that was erased here"] += rows
                continue
            namespace = await namespace_named(log, name, who)
            self._tally.namespaces.append(name)
            await take(namespace, self._memories(name))
            await self._audit_rows(log, namespace, who)
            await self._tokens(log, namespace, scopes, who)
        self._tally.skipped += {
            f"{what}, which are not carried over": self._count(t) for t, what in _LEFT_BEHIND.items()
        }

    async def _was_erased(self, log: Log, name: str) -> bool:
        """An erasure takes a namespace's name and its tokens' rows, and leaves their hashes in the log."""
        if "api_tokens" not in self._columns:
            return False
        query = f"SELECT lower(token_hash) FROM api_tokens WHERE {self._owner('api_tokens')} = ?"
        for (hashed,) in self._source.execute(query, (name,)).fetchall():
            if not await find_token(log, str(hashed)) and await log.vouched("token", None, hash=str(hashed)):
                return True
        return False

    def _memories(self, name: str) -> Iterator[Line]:
        keyed = "0"
        if "entity" in self._columns["memories"]:
            keyed = "COALESCE(trim(entity) <> '' AND trim(attribute) <> '', 0)"
        yield from self._plain(self._rows("memories", name, f"AND NOT {keyed} ORDER BY rowid"))
        if keyed != "0":
            order = "lower(trim(entity)), replace(replace(lower(trim(attribute)), ' ', '_'), '-', '_'), rowid"
            rows = self._rows("memories", name, f"AND {keyed} ORDER BY {order}")
            for _, same in groupby(rows, lambda row: (row["entity"].strip().lower(), as_predicate(row["attribute"]))):
                yield from self._fact(list(same))

    def _plain(self, rows: Iterator[dict[str, Any]]) -> Iterator[Line]:
        for row in rows:
            if row.get("valid_until"):
                self._tally.skipped["memories that had been replaced or merged"] += 1
                continue
            yield {
                "origin": origin(SYSTEM, row["id"]),
                "type": row["type"] if row["type"] in _TYPES else "fact",
                "importance": min(1, max(0, row["importance"])) if isinstance(row["importance"], int | float) else None,
                **{name: row.get(name) for name in ("text", "topic", "created_at", "access_count", "agent_id")},
                "session_id": row.get("session_id"),
            }

    def _fact(self, rows: list[dict[str, Any]]) -> Iterator[Line]:
        """The newest row that is open is the current value. Any other that is open stays as a memory."""
        usable = [row for row in rows if can_be_fact(row["entity"], row["value"]) and len(row["text"]) <= 4000]
        current = next((row for row in reversed(usable) if not row["valid_until"]), None)
        before = usable[: usable.index(current)] if current else usable
        chain = [*(row for row in before if row["valid_until"]), *([current] if current else [])]
        in_chain = {row["id"] for row in chain}
        yield from self._plain(row for row in rows if row["id"] not in in_chain)
        events = [
            {"origin": origin(SYSTEM, row["id"]), "subject": row["entity"], "predicate": as_predicate(row["attribute"])}
            | {"value": row["value"], "text": row["text"], "topic": row["topic"], "by": SYSTEM}
            | {"valid_from": row["created_at"], "recorded_at": row["created_at"]}
            for row in chain
        ]
        yield from history(events, chain[-1]["valid_until"] if chain else None)

    async def _tokens(self, log: Log, namespace: Namespace, scopes: Sequence[str], who: Mapping[str, Any]) -> None:
        for row in self._rows("api_tokens", namespace.name):
            known = await find_token(log, hashed := str(row["token_hash"]).lower())
            if row["revoked"] and known and await revoke_token(log, known.id, who):
                self._tally.added["revocations"] += 1
            elif row["revoked"] or known:
                self._tally.skipped["revoked tokens" if row["revoked"] else "tokens that are here already"] += 1
            else:
                await add_token(log, hashed, namespace.name, f"{SYSTEM} {str(row['id'])[:8]}", scopes, None, who)
                self._tally.added["tokens"] += 1

    async def _audit_rows(self, log: Log, namespace: Namespace, who: Mapping[str, Any]) -> None:
        await index.catch_up(log.database)
        known = {row async for page in scan.pages(log.database, _KNOWN, 0, namespace.id) for _, row in page}
        table, successors = "tool_call_records", {_FIRST_PREV: 0}
        if "row_hash" in self._columns.get(table, ()):
            query = f"SELECT row_hash, 0 FROM {table} WHERE {self._owner(table)} = ?"
            successors |= dict(self._source.execute(query, (namespace.name,)))
        rows, context = self._rows(table, namespace.name), members(who)
        while batch := list(islice(rows, 1000)):
            records = []
            for row in batch:
                self._tally.audit[found := _check(row, successors)] += 1
                if (blinded := namespace.blind(f"{SYSTEM}\0{row['id']}")) not in known:
                    fields = members({"from": SYSTEM, "row": blinded, "check": found})
                    records.append(Record(namespace, "imported", fields, context, orjson.dumps(row, default=repr)))
            await asyncio.gather(*map(log.ledger.append, records))
            self._tally.added["audit rows"] += len(records)
            self._tally.skipped["audit rows that are here already"] += len(batch) - len(records)


def _check(row: Mapping[str, Any], successors: dict[str, int]) -> str:
    """Calls at the same time follow the same row, so an honest chain forks."""
    if not row.get("row_hash"):
        return "unchained"
    said = f"{row['prev_hash']}{row['tool_name']}{row['timestamp']}{row['inputs_hash']}"
    if sha256(said.encode()).hexdigest() != row["row_hash"]:
        return "altered"
    if row["prev_hash"] not in successors:
        return "follows_a_missing_row"
    successors[row["prev_hash"]] += 1
    return "fork" if successors[row["prev_hash"]] > 1 else "linked"
