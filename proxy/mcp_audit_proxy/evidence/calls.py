"""Finds calls. A page costs the same however long the log is."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.masking import mask_name
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.store import index
from mcp_audit_proxy.times import iso_time

_RARER_FIRST = ("session", "principal", "tool", "ns", "outcome", "upstream")
_COUNTED = 50_000
_UNINDEXED = " || ''"

_SELECT = f"""
    SELECT c.idx, c.outcome, leaf,
        (SELECT CAST({{leaf}} ->> 'duration' AS BIGINT) FROM entries e JOIN records USING (idx)
         WHERE e.call = c.call AND e.outcome = c.outcome ORDER BY +e.idx DESC LIMIT 1),
        {scan.SMALL_SEALED}
    FROM calls c JOIN records USING (idx) WHERE c.idx >= ?
"""


@dataclass(frozen=True)
class CallFilter:
    namespace: str | None = None
    principal: str | None = None
    upstream: str | None = None
    tool: str | None = None
    session: str | None = None
    outcome: str | None = None
    since_us: int | None = None
    until_us: int | None = None


@dataclass(frozen=True)
class CallSummary:
    call_id: str
    time: str
    namespace: str | None
    principal: str | None
    client: str | None
    upstream: str
    method: str | None
    tool: str | None
    session: str | None
    outcome: str
    duration_ms: float | None
    token_id: str | None
    index: int
    erased: bool


async def newest_calls(
    log: Log, wanted: CallFilter, limit: int, size: int, first: int = 0
) -> AsyncIterator[CallSummary]:
    """The last `limit` matches among the records `first` to `size`, or all if `limit` is 0, oldest first."""
    where, params, start = await conditions(log, wanted, size)
    start = max(start, first)
    if limit:
        query = f"SELECT idx FROM calls c WHERE c.idx >= ? {where} ORDER BY idx DESC LIMIT ?"
        [(start,)] = await log.database.fetch(f"SELECT min(idx) FROM ({query}) newest", start, *params, limit)
        if start is None:
            return
    async for call in _summaries(log, where, params, start):
        yield call


async def calls_ended(log: Log, wanted: CallFilter, start: int, size: int) -> AsyncIterator[CallSummary]:
    """The matches that got an outcome from the records `start` to `size`."""
    where, params, first = await conditions(log, wanted, size)
    where += """ AND c.idx IN (
        SELECT opening.idx FROM entries closing JOIN entries opening ON opening.call = closing.call
        WHERE closing.idx >= ? AND closing.idx < ? AND closing.outcome IS NOT NULL)"""
    async for call in _summaries(log, where, [*params, start, size], first):
        yield call


async def call_at(log: Log, idx: int) -> CallSummary | None:
    return await anext(_summaries(log, "AND c.idx = ?", [idx], idx), None)


async def calls_at(log: Log, indexes: list[int]) -> AsyncIterator[CallSummary]:
    if indexes:
        async for call in _summaries(log, "AND c.idx {one_of}", [indexes], 0):
            yield call


async def among(log: Log, wanted: CallFilter, size: int) -> Callable[[list[str]], Awaitable[dict[str, int]]]:
    """A function that gives the index of each of some calls, if it matches."""
    where, params, start = await conditions(log, wanted, size)
    query = f"""SELECT call, idx FROM (SELECT calls.* FROM entries e JOIN calls USING (idx) WHERE e.call {{one_of}}
                LIMIT {1 << 62}) c WHERE c.idx >= ? {where}"""

    async def choose(call_ids: list[str]) -> dict[str, int]:
        return dict(await log.database.fetch(query, call_ids, start, *params))

    return choose


async def indexed_size(log: Log) -> int:
    return (await index.extent(log.database))[0]


async def conditions(log: Log, wanted: CallFilter, size: int) -> tuple[str, list[Any], int]:
    start, end = await scan.span_of(log.database, size, wanted.since_us, wanted.until_us)
    choices: dict[str, list[str]] = {}
    blinded = {"session": wanted.session, "principal": wanted.principal, "tool": wanted.tool}
    namespaces = []
    if wanted.namespace is not None:
        namespaces = [found] if (found := await log.namespaces.find(wanted.namespace)) else []
        choices["ns"] = [namespace.id for namespace in namespaces]
    elif any(blinded.values()):
        namespaces = await log.namespaces.all()
    for column, text in blinded.items():
        if text is not None:
            choices[column] = [namespace.blind(text) for namespace in namespaces]
    if wanted.tool is not None:
        choices["tool"].append(wanted.tool)
    for column, text in (("upstream", wanted.upstream), ("outcome", wanted.outcome)):
        if text is not None:
            choices[column] = [text]
    tests = {column: ("= ?", v[0]) if len(v) == 1 else ("{one_of}", v) for column, v in choices.items()}
    rarest = await _rarest(log, tests, start, end) if len(tests) > 1 else None
    # `||` keeps a database from going by another column's index.
    where = "".join(
        f" AND c.{column}{'' if rarest in (None, column) else _UNINDEXED} {test}" for column, (test, _) in tests.items()
    )
    return f"AND c.idx < ?{where}", [end, *(value for _, value in tests.values())], start


async def _rarest(log: Log, tests: Mapping[str, tuple[str, Any]], start: int, end: int) -> str:
    """The column whose test the fewest calls pass. SQLite has no statistics, and would take any."""
    counts: dict[str, int] = {}
    for column in sorted(tests, key=_RARER_FIRST.index):
        test, value = tests[column]
        query = f"SELECT count(*) FROM (SELECT 1 FROM calls WHERE {column} {test} AND idx >= ? AND idx < ? LIMIT ?) few"
        [(counts[column],)] = await log.database.fetch(query, value, start, end, min([_COUNTED, *counts.values()]))
    return min(counts, key=counts.__getitem__)


async def _summaries(log: Log, where: str, params: list[Any], start: int) -> AsyncIterator[CallSummary]:
    async for call, _, _ in calls_with_leaves(log, where, params, start):
        yield call


async def calls_with_leaves(
    log: Log, where: str, params: list[Any], start: int
) -> AsyncGenerator[tuple[CallSummary, dict[str, Any], bytes], None]:
    """Each with the leaf of its first record, read and as text."""
    async for page in scan.pages(log.database, f"{_SELECT} {where}", start, *params):
        async for rows in scan.with_payloads(log.database, page):
            for idx, outcome, text, duration_us, sealed, _ in rows:
                payload = await log.open(leaf := scan.read_leaf(idx, text), sealed)
                # Of an erased call, there is what its leaf says in the clear.
                context = payload.context if payload else {name: leaf.get(name) for name in ("method", "tool")}
                chosen = (context.get(name) for name in ("client", "method", "tool", "session"))
                client, method, tool, session = (value and mask_name(value) for value in chosen)
                name = context.get("namespace") or await log.namespaces.name_of(leaf["ns"])
                call = CallSummary(
                    *(leaf["call"], iso_time(leaf["time"]), name, context.get("principal"), client),
                    *(leaf["upstream"], method, tool, session, outcome),
                    *(None if duration_us is None else duration_us / 1000, leaf.get("token"), idx, not payload),
                )
                yield call, leaf, text
