"""A namespace's calls and what it spent on the model, session by session."""

from collections.abc import Collection
from typing import Any

from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import CallFilter, calls_at, conditions, indexed_size
from mcp_audit_proxy.evidence.masking import mask_name
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.store import index
from mcp_audit_proxy.upstreams.model import NANO

MAX_SESSIONS = 200
_MAX_TOOLS = 50
_SUMS = ", ".join(f"CAST(COALESCE(sum({name}), 0) AS BIGINT)" for name in ("tokens_in", "tokens_out", "cost", "held"))


def _usage(tokens_in: int = 0, tokens_out: int = 0, cost: int = 0, held: int = 0) -> dict[str, Any]:
    unknown = {"unsettled_usd": held / NANO} if held else {}
    return {"llm_tokens_in": tokens_in, "llm_tokens_out": tokens_out, "cost_usd": cost / NANO, **unknown}


async def usage_of_calls(log: Log, call_ids: Collection[str]) -> dict[str, dict[str, Any]]:
    query = f"SELECT call, {_SUMS} FROM entries e JOIN model_calls USING (idx) WHERE e.call {{one_of}} GROUP BY call"
    used = {call: sums for call, *sums in await log.database.fetch(query, list(call_ids))}
    return {call: _usage(*used.get(call, ())) for call in call_ids}


async def usage_since(log: Log, only: Namespace | None, since_us: int) -> dict[str, Any]:
    query = f"SELECT {_SUMS} FROM model_calls WHERE at >= ? {'AND ns = ?' * bool(only)}"
    [sums] = await log.database.fetch(query, since_us, *([only.id] if only else []))
    return _usage(*sums)


async def cost_summary(log: Log, namespace: Namespace, wanted: CallFilter) -> dict[str, Any]:
    """The newest sessions, and totals over all."""
    await index.catch_up(log.database)
    fetch = log.database.fetch
    where, params, start = await conditions(log, wanted, await indexed_size(log))
    called, params = f"FROM calls c WHERE c.idx >= ? {where} AND c.tool IS NOT NULL", [start, *params]
    query = f"""SELECT COALESCE(session, ''), max(idx), min(idx), count(*) {called}
                GROUP BY session ORDER BY 2 DESC LIMIT {MAX_SESSIONS + 1}"""
    made = {session: rest for session, *rest in await fetch(query, *params)}
    used = await _usage_by_session(log, namespace, wanted)
    newest = sorted(made.keys() | used.keys(), key=lambda session: -(made.get(session) or used[session])[0])
    shown = newest[:MAX_SESSIONS]
    query = f"""SELECT COALESCE(session, ''), max(idx) {called} AND COALESCE(session, '') {{one_of}}
                GROUP BY session, tool ORDER BY 2 DESC LIMIT {MAX_SESSIONS * _MAX_TOOLS}"""
    tools = await fetch(query, *params, shown)
    indexes = sorted({*(idx for row in made.values() for idx in row[:2]), *(idx for _, idx in tools)})
    calls = {call.index: call for some in scan.in_parts(indexes) async for call in calls_at(log, some)}
    sessions = []
    for session in shown:
        last, first, count = made.get(session, (None, None, 0))
        ends = [calls[first], calls[last]] if count else []
        label = next((one.session for one in ends if one.session), None)
        if session in used and not label:
            label = await _label_at(log, used[session][0])
        sessions.append(
            {"session_id": label or session or None, "tool_calls": count}
            | _usage(*used.get(session, [0])[1:])
            | {"first_call": ends[0].time if ends else None, "last_call": ends[1].time if ends else None}
            | {"tools_used": sorted({calls[idx].tool or "" for owner, idx in tools if owner == session})}
        )
    [(total,)] = await fetch(f"SELECT count(*) {called}", *params)
    totals = {"total_cost_usd": sum(row[3] for row in used.values()) / NANO, "total_tool_calls": total}
    return {"sessions": sessions, **totals, "has_more": len(newest) > MAX_SESSIONS}


async def _usage_by_session(log: Log, namespace: Namespace, wanted: CallFilter) -> dict[str, list[int]]:
    """For each, the index of its last use of the model, and its sums."""
    where = "ns = ? AND at >= ? AND at < ?" + " AND session = ?" * bool(wanted.session)
    params = [namespace.id, wanted.since_us or 0, 1 << 62 if wanted.until_us is None else wanted.until_us]
    params += [namespace.blind(wanted.session)] if wanted.session else []
    query = f"SELECT COALESCE(session, ''), max(idx), {_SUMS} FROM model_calls WHERE {where} GROUP BY session"
    return {session: rest for session, *rest in await log.database.fetch(query, *params)}


async def _label_at(log: Log, idx: int) -> str | None:
    """That of a session which was named only in a tool's arguments."""
    _, payload = await scan.record_at(log, idx)
    return mask_name(label) if payload and (label := payload.context.get("session")) else None
