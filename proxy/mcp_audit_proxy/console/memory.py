"""A namespace's memories and facts, through the memory plugin's own tools, which record an operator's reading."""

from collections.abc import Mapping
from typing import Any

from mcp_audit_proxy.console.viewer import Problem
from mcp_audit_proxy.console.visit import Visit
from mcp_audit_proxy.gateway.client import Answer
from mcp_audit_proxy.plugin import ToolError
from mcp_audit_proxy.upstreams.plugin_context import PluginContext, run_tool

_PLUGIN = "memory"
_PAGE = 25


async def memories(visit: Visit) -> Answer:
    if visit.namespace_name is None:
        return visit.page("memory", names=await visit.namespace_names())
    if (query := visit.text("query")) and query.strip():
        found = await _ask(visit, "search_memories", query=query, limit=_PAGE)
        return visit.page("memory", memories=found["results"], onward=None, total=None)
    page = await _ask(visit, "inspect_memories", limit=_PAGE, offset=visit.number("offset"))
    return visit.page("memory", memories=page["memories"], onward=page["next_offset"], total=page["total"])


async def fact(visit: Visit) -> Answer:
    about = {name: visit.text(name) or "" for name in ("subject", "predicate")}
    found = await _ask(visit, "fact_history", **about, before_version=visit.number("before"))
    return visit.page("fact", events=found["history"], has_more=found["has_more"], **about)


async def _ask(visit: Visit, tool: str, **arguments: object) -> Mapping[str, Any]:
    if not (namespace := await visit.namespace()):
        raise Problem(400, "Choose a namespace.")
    context = PluginContext(visit.log, _PLUGIN, namespace, visit.viewer.actor["actor"], operator=True)
    try:
        return await run_tool(visit.parts.services[_PLUGIN], context, tool, arguments)
    except ToolError as error:
        raise Problem(400, "Memory could not answer that.", str(error)) from None
