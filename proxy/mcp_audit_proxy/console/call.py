"""One call, and the session that it belongs to. Each look at their payloads is recorded first."""

import re
from contextlib import aclosing

from mcp_audit_proxy.console import pages
from mcp_audit_proxy.console.viewer import Problem
from mcp_audit_proxy.console.visit import Visit
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import call_at
from mcp_audit_proxy.evidence.context import MAX_EARLIER, context_of
from mcp_audit_proxy.evidence.masking import mask_name
from mcp_audit_proxy.evidence.receipt import make_receipt
from mcp_audit_proxy.evidence.timeline import Step, timeline
from mcp_audit_proxy.evidence.transcript import first_index, transcript
from mcp_audit_proxy.gateway.client import Answer
from mcp_audit_proxy.store import index

_EARLIER = 10
_STEPS = 50


async def call(visit: Visit, call_id: str, *, revealed: bool = False) -> Answer:
    log, viewer = visit.log, visit.viewer
    await _require_own(visit, call_id)
    found = await transcript(log, call_id, viewer.actor if revealed else None, pages.MAX_SHOWN_LENGTH)
    leaf = found.records[0].leaf
    if found.call.namespace is not None and not revealed:
        await visit.note_reading(await log.namespaces.get(leaf["ns"]), "call", call_id)
    most = MAX_EARLIER if visit.text("earlier") else _EARLIER
    known = await context_of(log, visit.parts.keepers, found.call, leaf, most)
    return visit.page("call", found=found, call=found.call, known=known, revealed=revealed)


async def reveal(visit: Visit, call_id: str) -> Answer:
    if not visit.viewer.is_admin:
        raise Problem(403, "Only an admin can reveal credentials.")
    return await call(visit, call_id, revealed=True)


async def receipt(visit: Visit, call_id: str) -> Answer:
    await _require_own(visit, call_id)
    headers = pages.headers("text/plain", {"Content-Disposition": f'attachment; filename="{call_id}.tlog-proof"'})
    return Answer(200, await make_receipt(visit.log, call_id, None), headers)


async def session(visit: Visit, call_id: str) -> Answer:
    log = visit.log
    leaf, payload = await scan.record_at(log, await _require_own(visit, call_id))
    if not payload or not (label := payload.context.get("session")):
        raise Problem(404, "This call has no session label.", "Clients give one with ?session= or X-Audit-Session.")
    await visit.note_reading(namespace := await log.namespaces.get(leaf["ns"]), "session", call_id)
    steps: list[Step] = []
    later = None
    async with aclosing(timeline(log, label, namespace.name, visit.number("from") or 0)) as all_steps:
        async for step in all_steps:
            if len(steps) == _STEPS:
                later = step.index
                break
            steps.append(step)
    shown = mask_name(label)
    listed = shown == label and visit.links.to("calls", namespace=namespace.name, session=label)
    return visit.page("session", label=shown, listed=listed, steps=steps, later=later)


async def _require_own(visit: Visit, call_id: str) -> int:
    """Return its first record's index. Another tenant's call is answered just as one that does not exist."""
    log = visit.log
    await index.catch_up(log.database)
    idx = await first_index(log, call_id) if re.fullmatch("[0-9a-f]{24}", call_id) else None
    if idx is None or not (found := await call_at(log, idx)) or not visit.viewer.sees(found.namespace):
        raise Problem(404, "There is no call with that id.")
    return idx
