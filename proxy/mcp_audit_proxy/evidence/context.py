"""What an agent knew when it made a call: its session's earlier results, the memories among them, and its tools."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import CallSummary, calls_at
from mcp_audit_proxy.evidence.gist import gist
from mcp_audit_proxy.evidence.masking import mask_start
from mcp_audit_proxy.evidence.tool_changes import render_tool
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.plugin import Keeper
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.times import iso_time
from mcp_audit_proxy.upstreams.plugin_context import PluginContext

MAX_EARLIER = 200
_EXCERPT = 1000
_RETURNED = re.compile(rb'"id":"([0-9a-f]{32})"')
_RESULT = """
    SELECT idx, leaf, sealed FROM entries e JOIN records USING (idx)
    WHERE e.call = ? AND e.outcome IS NOT NULL AND +e.idx < ? ORDER BY +e.idx DESC LIMIT 1
"""
_DEFINITIONS = """
    SELECT idx, {leaf} ->> 'upstream' FROM entries e JOIN records USING (idx)
    WHERE e.call IS NULL AND e.kind = 'definitions' AND e.ns = ? AND +e.idx < ? ORDER BY +e.idx DESC
"""


@dataclass
class Earlier:
    call: CallSummary
    result: str | None
    """The start of it; None if it was not kept."""


@dataclass
class Recalled:
    id: str
    returned_by: str
    text: str | None
    now: str


@dataclass
class InForce:
    upstream: str
    since: str
    tools: dict[str, str]
    """The digest of each definition."""
    definition: str | None = None
    """That of the tool which was called."""


@dataclass
class CallContext:
    earlier: list[Earlier] = field(default_factory=list)
    has_more: bool = False
    memories: list[Recalled] = field(default_factory=list)
    definitions: list[InForce] = field(default_factory=list)


async def context_of(
    log: Log, keepers: Mapping[str, Keeper], call: CallSummary, leaf: Mapping[str, Any], most: int = MAX_EARLIER
) -> CallContext:
    """`leaf` is that of the call's first record. A call without a session label has only its tools for context.

    Credentials are masked, since revealing one call does not reveal the others.
    """
    found = CallContext()
    if call.namespace is None:
        return found
    query = "SELECT idx FROM calls WHERE session = ? AND idx < ? ORDER BY idx DESC LIMIT ?"
    rows = await log.database.fetch(query, leaf.get("session"), call.index, most + 1)
    found.has_more = len(rows) > most
    returned: dict[str, dict[str, str]] = {name: {} for name in keepers}
    async for earlier in calls_at(log, [idx for (idx,) in rows[:most]]):
        # One that was still running had told the agent nothing.
        for idx, text, sealed in await log.database.fetch(_RESULT, earlier.call_id, call.index):
            payload = await log.open(closing := scan.read_leaf(idx, text), sealed)
            frame = payload.frame if payload and closing["kind"] == "result" and "withheld" not in closing else b""
            found.earlier.append(Earlier(earlier, gist(frame, _EXCERPT)))
            if earlier.upstream in keepers:
                ids = [one.decode() for one in _RETURNED.findall(frame)] or await _recalled_by(log, earlier.call_id)
                returned[earlier.upstream] |= dict.fromkeys(ids, earlier.call_id)
    namespace = await log.namespaces.get(leaf["ns"])
    for name, calls in returned.items():
        fates = await keepers[name].fates(PluginContext(log, name, namespace, name), list(calls)) if calls else {}
        for item_id, fate in fates.items():
            said = await text_at(log, keepers[name], fate.record)
            text = mask_start(said[1], _EXCERPT) if said else None
            found.memories.append(
                Recalled(item_id, calls[item_id], text, "erased" if fate.record and not text else fate.now)
            )
    found.definitions = await _in_force(log, namespace, call)
    return found


async def _recalled_by(log: Log, call_id: str) -> list[str]:
    """What a search returned is in a leaf too, which outlasts its result."""
    rows = await log.database.fetch(
        "SELECT idx, leaf FROM entries e JOIN records USING (idx) WHERE e.call = ?", call_id
    )
    return [one for row in rows for one in scan.read_leaf(*row).get("memories", ())]


async def text_at(log: Log, keeper: Keeper, idx: int | None) -> tuple[int, str] | None:
    """When the item in a record was stored, and what it says."""
    leaf, payload = await scan.record_at(log, idx)
    return (leaf["time"], item.summary) if payload and (item := keeper.item(leaf, payload.frame)) else None


async def _in_force(log: Log, namespace: Namespace, call: CallSummary) -> list[InForce]:
    found: dict[str, InForce] = {}
    for idx, upstream in await log.database.fetch(_DEFINITIONS, namespace.id, call.index):
        known = found.get(upstream)
        if known and (upstream != call.upstream or known.definition or call.tool not in known.tools):
            continue
        leaf, payload = await scan.record_at(log, idx)
        if payload:
            tools = payload.context["tools"]
            known = found.setdefault(upstream, InForce(upstream, iso_time(leaf["time"]), tools))
            # The frame that showed the last change may be another page of the list.
            if upstream == call.upstream and call.tool and tools.get(call.tool) == known.tools.get(call.tool):
                known.definition = render_tool(frames.parse(payload.frame).result, call.tool) or None
    return list(found.values())
