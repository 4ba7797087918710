"""What can be called, and by whom."""

from mcp_audit_proxy.access.tokens import list_tokens
from mcp_audit_proxy.console.visit import Visit
from mcp_audit_proxy.evidence.tool_changes import tool_changes
from mcp_audit_proxy.gateway.client import Answer
from mcp_audit_proxy.store import index

_CHANGES, _TOOLS, _TOKENS = 25, 100, 100


async def tools(visit: Visit) -> Answer:
    await visit.note_reading(await visit.namespace(), "definitions")
    await index.catch_up(visit.log.database)
    found = await tool_changes(visit.log, visit.text("upstream"), visit.namespace_name)
    newest = {(one.upstream, one.tool): one for one in found}
    listed = [one for _, one in sorted(newest.items()) if one.digest]
    changes = [one for one in reversed(found) if one.change != "first" or one.withheld]
    page = visit.number("page") or 0
    return visit.page(
        "tools",
        changes=changes[page * _CHANGES :][:_CHANGES],
        tools=listed[page * _TOOLS :][:_TOOLS],
        onward=page + 1 if max(len(changes) / _CHANGES, len(listed) / _TOOLS) > page + 1 else None,
    )


async def tokens(visit: Visit) -> Answer:
    page = visit.number("page") or 0
    found = (await list_tokens(visit.log, await visit.namespace()))[::-1][page * _TOKENS :]
    return visit.page("tokens", tokens=found[:_TOKENS], onward=page + 1 if len(found) > _TOKENS else None)
