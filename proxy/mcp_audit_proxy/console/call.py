"""One call, and the session that it belongs to. Each look at their payloads is recorded first."""

import re
from contextlib import aclosing

from aiohttp import web

from mcp_audit_proxy.console import pages
from mcp_audit_proxy.console.viewer import Problem
from mcp_audit_proxy.console.visit import Visit
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.context import MAX_EARLIER, context_of
from mcp_audit_proxy.evidence.receipt import make_receipt
from mcp_audit_proxy.evidence.timeline import Step, timeline
from mcp_audit_proxy.evidence.transcript import transcript
from mcp_audit_proxy.store import index

_EARLIER = 10
_STEPS = 50


async def call(visit: Visit, call_id: str, *, revealed: bool = False) -> web.Response:
    log, viewer = visit.log, visit.viewer
    await _require_own(visit, call_id)
    found = await transcript(log, call_id, viewer.actor if revealed else None, pages.MAX_SHOWN_LENGTH)
    leaf = found.records[0].leaf
    if found.call.namespace is not None and not revealed:
        await visit.note_reading(await log.namespaces.get(leaf["ns"]), "call", call_id)
    most = MAX_EARLIER if visit.text("earlier") else _EARLIER
    known = await context_of(log, visit.parts.keepers, found.call, leaf, most)
    return visit.page("call", found=found, call=found.call, known=known, revealed=revealed)


async def reveal(visit: Visit, call_id: str) -> web.Response:
    if not visit.viewer.is_admin:
        raise Problem(403, "Only an admin can reveal credentials.")
    return await call(visit, call_id, revealed=True)


async def receipt(visit: Visit, call_id: str) -> web.Response:
    await _require_own(visit, call_id)
    headers = pages.HEADERS | {"Content-Disposition": f'attachment; filename="{call_id}.tlog-proof"'}
    return web.Response(body=await make_receipt(visit.log, call_id, None), content_type="text/plain", headers=headers)


async def session(visit: Visit) -> web.Response:
    if not (label := visit.text("label")):
        raise Problem(400, "Open a session from one of its calls.")
    await visit.note_reading(await visit.namespace(), "session")
    await index.catch_up(visit.log.database)
    steps: list[Step] = []
    later = None
    async with aclosing(timeline(visit.log, label, visit.namespace_name, visit.number("from") or 0)) as all_steps:
        async for step in all_steps:
            if len(steps) == _STEPS:
                later = step.index
                break
            steps.append(step)
    return visit.page("session", label=label, steps=steps, later=later)


async def _require_own(visit: Visit, call_id: str) -> None:
    """Another tenant's call is answered just as one that does not exist."""
    log = visit.log
    await index.catch_up(log.database)
    query = "SELECT idx, leaf FROM entries e JOIN records USING (idx) WHERE e.call = ? ORDER BY +idx LIMIT 1"
    for row in await log.database.fetch(query, call_id) if re.fullmatch("[0-9a-f]{24}", call_id) else ():
        if visit.viewer.sees(await log.namespaces.name_of(scan.read_leaf(*row)["ns"])):
            return
    raise Problem(404, "There is no call with that id.")
