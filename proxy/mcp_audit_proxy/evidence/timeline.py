"""One session in order: its calls with the start of what went in and came out, and what people did about them."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import CallFilter, CallSummary, among, indexed_size, newest_calls
from mcp_audit_proxy.evidence.events import Event, list_events
from mcp_audit_proxy.evidence.gist import gist
from mcp_audit_proxy.ledger.log import Log

_OF_CALL = """
    SELECT idx, leaf, sealed FROM entries e JOIN records USING (idx)
    WHERE e.call = ? AND e.kind || '' IN ('request', 'refusal', 'result') ORDER BY +idx
"""


@dataclass
class Step:
    call: CallSummary | None = None
    sent: str | None = None
    received: str | None = None
    event: Event | None = None

    @property
    def index(self) -> int:
        return self.call.index if self.call else self.event.index if self.event else 0


async def timeline(log: Log, session: str, namespace: str | None, start: int = 0) -> AsyncGenerator[Step, None]:
    """From the record `start` on."""
    events = await list_events(log, None if namespace is None else await log.namespaces.named(namespace))
    wanted, size = CallFilter(namespace, session=session), await indexed_size(log)
    own: set[str | None] = {*await (await among(log, wanted, size))([one.about for one in events if one.about])}

    def due(before: float) -> list[Step]:
        steps = []
        while events and events[0].index < before:
            if (event := events.pop(0)).session == session or event.about in own:
                own.add(event.id)
                steps += [Step(event=event)] * (event.index >= start)
        return steps

    async for call in newest_calls(log, wanted, 0, size, start):
        for step in due(call.index):
            yield step
        step = Step(call)
        for idx, text, sealed in await log.database.fetch(_OF_CALL, call.call_id):
            payload = await log.open(leaf := scan.read_leaf(idx, text), sealed)
            setattr(step, "received" if leaf["kind"] == "result" else "sent", payload and gist(payload.frame, 300))
        yield step
    for step in due(float("inf")):
        yield step
