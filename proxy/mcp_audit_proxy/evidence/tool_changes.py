"""How upstreams' tools and instructions have changed, read back from the records of their definitions."""

import difflib
import json
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.gateway.pins import Pins
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import fields
from mcp_audit_proxy.times import iso_time

INSTRUCTIONS = "(instructions)"
_RECORDS = f"""
    SELECT idx, leaf, {scan.SMALL_SEALED} FROM entries e JOIN records USING (idx)
    WHERE +e.idx >= ? AND e.call IS NULL AND e.kind = 'definitions'
"""


@dataclass
class ToolChange:
    time: str
    index: int
    namespace: str
    upstream: str
    tool: str
    change: str
    """`first` for what an upstream began with; then `added`, `changed` or `removed`."""
    before: str
    after: str
    digest: str | None
    withheld: bool = False
    """Whether this is the tool as it now is, under a pin, and not approved."""


async def tool_changes(log: Log, upstream: str | None, namespace: str | None) -> list[ToolChange]:
    """Oldest first. A change that several namespaces saw is listed for the first of them."""
    changes: dict[tuple[Any, ...], ToolChange] = {}
    latest: dict[tuple[str, str], dict[str, ToolChange]] = {}
    listed: set[str] = set()
    newest: dict[tuple[str, str], ToolChange] = {}
    async for leaf, name, context, frame in _records(log, namespace):
        if upstream not in (None, leaf["upstream"]):
            continue
        seen = latest.setdefault((name, leaf["upstream"]), {})
        digests = context["tools"] | ({INSTRUCTIONS: context["instructions"]} if context["instructions"] else {})
        page = frame["tools"] if leaf["subject"] == "tools" else ()
        # An upstream's first list is over once it has ended, or a page of it has come again.
        began = leaf["upstream"] in listed or any(str(fields(one).get("name")) in seen for one in page)
        if leaf["subject"] == "tools" and (began or frame.get("nextCursor") is None):
            listed.add(leaf["upstream"])
        for tool in dict.fromkeys([*digests, *seen]):
            # A namespace that is new to a tool is compared with whichever saw it last.
            last, digest = seen.get(tool) or newest.get((leaf["upstream"], tool)), digests.get(tool)
            if last and last.digest == digest:
                seen[tool] = last
                continue
            before, after = last.after if last else "", render_tool(frame, tool) if digest else ""
            kind = "removed" if not digest else "changed" if before else "added" if began else "first"
            change = ToolChange(
                iso_time(leaf["time"]), leaf["index"], name, leaf["upstream"], tool, kind, before, after, digest
            )
            # A change that is made again after being undone is a new one.
            key = (leaf["upstream"], tool, last and last.index, digest)
            seen[tool] = newest[leaf["upstream"], tool] = changes.setdefault(key, change)
    pins = Pins(log)
    await pins.refresh()
    trusted = {
        (one.upstream, one.tool): one.after for one in changes.values() if one.digest in pins.approved[one.upstream]
    }
    for change in (change for seen in latest.values() for change in seen.values() if change.tool != INSTRUCTIONS):
        approved = pins.approved.get(change.upstream)
        change.withheld = bool(approved and change.digest and change.digest not in approved)
        if change.withheld:
            # Whoever approves must see all that they approve, however many steps it came in.
            change.before = trusted.get((change.upstream, change.tool), "")
    return list(changes.values())


async def _records(
    log: Log, namespace: str | None
) -> AsyncIterator[tuple[dict[str, Any], str, dict[str, Any], Mapping[str, Any]]]:
    only = None
    if namespace is not None and not (only := await log.namespaces.find(namespace)):
        return
    query, params = (f"{_RECORDS} AND e.ns = ?", [only.id]) if only else (_RECORDS, [])
    async for page in scan.pages(log.database, query, 0, *params):
        async for rows in scan.with_payloads(log.database, page):
            for idx, text, sealed, _ in rows:
                if payload := await log.open(leaf := scan.read_leaf(idx, text), sealed):
                    context = payload.context
                    yield leaf, context["namespace"], context, frames.parse(payload.frame).result


def difference(before: str, after: str) -> Iterator[str]:
    """The lines of a unified diff, without its heading."""
    return islice(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=2), 2, None)


def render_tool(result: Mapping[str, Any], tool: str) -> str:
    if tool == INSTRUCTIONS:
        return str(result.get("instructions", ""))
    entries = [entry for entry in result.get("tools", ()) if fields(entry).get("name") == tool]
    return "\n".join(json.dumps(entry, indent=2, sort_keys=True, ensure_ascii=False) for entry in entries)
