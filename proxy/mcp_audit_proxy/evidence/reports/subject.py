"""What is held about one person, and where it went. It finds what `erase --subject` would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import CallSummary, calls_at
from mcp_audit_proxy.evidence.contents import CALL_KINDS
from mcp_audit_proxy.evidence.context import text_at
from mcp_audit_proxy.evidence.erasure import with_their_users
from mcp_audit_proxy.evidence.events import Event, list_events
from mcp_audit_proxy.evidence.gist import gist
from mcp_audit_proxy.evidence.masking import MASK, mask
from mcp_audit_proxy.evidence.needle import Needle
from mcp_audit_proxy.evidence.reports.figures import upstream_targets
from mcp_audit_proxy.evidence.traces import Traces
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.plugin import Keeper
from mcp_audit_proxy.upstreams.plugin_context import PluginContext


@dataclass(frozen=True)
class Remembered:
    namespace: str
    time: int
    text: str
    now: str


@dataclass(frozen=True)
class Mention:
    call: CallSummary
    sent: str | None
    received: str | None


@dataclass
class Recipient:
    target: str | None
    first: str
    last: str = ""
    calls: int = 0
    tools: dict[str, None] = field(default_factory=dict)


@dataclass
class Holdings:
    memories: list[Remembered] = field(default_factory=list)
    mentions: list[Mention] = field(default_factory=list)
    recipients: dict[str, Recipient] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    unsearched: int = 0


async def holdings(log: Log, keepers: Mapping[str, Keeper], subject: str, namespaces: Sequence[Namespace]) -> Holdings:
    found, needle = Holdings(), Needle(subject, whole_words=True)
    for namespace in await with_their_users(log, namespaces):
        await (traces := Traces(log, keepers, namespace, needle)).follow()
        found.unsearched += traces.unsearched
        found.memories += await _memories(traces)
        found.mentions += await _mentions(traces)
        if any(one.kind == "event" for one in traces.records.values()):
            found.events += [one for one in await list_events(log, namespace) if one.index in traces.records]
    found.mentions.sort(key=lambda one: one.call.index)
    targets = await upstream_targets(log)
    for call in (one.call for one in found.mentions if one.sent and one.call.outcome != "denied"):
        recipient = found.recipients.setdefault(call.upstream, Recipient(targets.get(call.upstream), call.time))
        recipient.last, recipient.calls = call.time, recipient.calls + 1
        recipient.tools[call.tool or call.method or ""] = None
    return found


async def _memories(traces: Traces) -> list[Remembered]:
    log, namespace, memories = traces.log, traces.namespace, []
    for name, keeper in traces.keepers.items():
        # A fact has two records, of which the first says more.
        records = sorted(traces.records.items(), reverse=True)
        first = {one.item: idx for idx, one in records if one.kind in keeper.kinds and one.item}
        items = sorted((idx, item) for item, idx in first.items())
        for some in scan.in_parts(items):
            fates = await keeper.fates(PluginContext(log, name, namespace, name), [item for _, item in some])
            for idx, item in some:
                if said := await text_at(log, keeper, idx):
                    memories.append(Remembered(namespace.name, said[0], mask(said[1]), fates[item].now))
    return memories


async def _mentions(traces: Traces) -> list[Mention]:
    by_call: dict[str, dict[bool, str]] = {}
    for idx, one in sorted(traces.records.items()):
        if one.call and one.kind in CALL_KINDS:
            excerpts = by_call.setdefault(one.call, {})
            if one.direct and (found := await _excerpt(traces, idx)):
                excerpts.setdefault(*found)
    mentions = []
    for some in scan.in_parts(by_call):
        query = "SELECT calls.idx FROM entries e JOIN calls USING (idx) WHERE e.call {one_of}"
        async for call in calls_at(traces.log, [idx for (idx,) in await traces.log.database.fetch(query, some)]):
            mentions.append(Mention(call, by_call[call.call_id].get(True), by_call[call.call_id].get(False)))
    return mentions


async def _excerpt(traces: Traces, idx: int) -> tuple[bool, str] | None:
    """Whether the client sent it, and what stands around the name."""
    leaf, payload = await scan.record_at(traces.log, idx)
    if not payload or not traces.needle or not traces.needle.is_in(payload.frame):
        return None
    frame = payload.frame
    for said in (gist(frame, len(frame)) or "", mask(frame.decode(errors="replace"))):
        if excerpt := traces.needle.excerpt(said.encode()):
            break
    return leaf["kind"] in ("request", "refusal") or leaf.get("from") == "client", excerpt or MASK
