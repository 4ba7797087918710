"""The list of calls, newest first, with the filters and the text search of `log`."""

import asyncio
import time
from contextlib import aclosing, suppress

from mcp_audit_proxy.console import pages
from mcp_audit_proxy.console.viewer import Problem, explained
from mcp_audit_proxy.console.visit import Visit
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence.calls import CallFilter, calls_at, indexed_size, newest_calls
from mcp_audit_proxy.evidence.text_search import TextSearch
from mcp_audit_proxy.gateway.client import Answer
from mcp_audit_proxy.protocol.methods import OUTCOMES
from mcp_audit_proxy.store import index
from mcp_audit_proxy.times import parse_time

_PAGE = 50
_MAX_SEARCHES = 4
# While calls are being relayed, a search rests this many times as long as it works.
_REST = 9
_ROWS_HERE = "<!--rows-->"


async def calls(visit: Visit) -> Answer | None:
    try:
        wanted, before = _filter(visit), visit.number("before")
    except Problem as problem:
        return visit.page("calls", problem.status, outcomes=OUTCOMES, problem=problem)
    await index.catch_up(visit.log.database)
    size = await indexed_size(visit.log)
    before = size if before is None else min(before, size)
    if (text := visit.text("q") or visit.text("contains")) and text.strip():
        return await _search(visit, TextSearch(visit.log, text, wanted), before, size)
    found = [call async for call in newest_calls(visit.log, wanted, _PAGE + 1, before)][::-1]
    older = found[_PAGE - 1].index if len(found) > _PAGE else None
    return visit.page("calls", outcomes=OUTCOMES, calls=found[:_PAGE], older=older)


def _filter(visit: Visit) -> CallFilter:
    outcome = visit.text("outcome")
    if outcome and (outcome := outcome.lower()) not in OUTCOMES:
        raise Problem(400, f"The outcome is one of {', '.join(OUTCOMES)}.")
    try:
        since_us, until_us = (
            parse_time(text, end_of_day=name == "until") if (text := visit.text(name)) else None
            for name in ("since", "until")
        )
    except ValueError as error:
        raise Problem(400, f"{error}.") from None
    principal, upstream, tool, session = map(visit.text, ("principal", "upstream", "tool", "session"))
    return CallFilter(visit.namespace_name, principal, upstream, tool, session, outcome, since_us, until_us)


async def _search(visit: Visit, search: TextSearch, before: int, size: int) -> Answer | None:
    """Each match is sent as it is found."""
    viewer, searches = visit.viewer, visit.parts.searches
    if len(searches) >= _MAX_SEARCHES:
        raise Problem(429, f"{_MAX_SEARCHES} searches are running already.", "Try again when one has ended.")
    searches.add(search)
    try:
        await search.record(viewer.actor, None if viewer.is_admin else viewer.identity.namespace)
        head, _, foot = visit.render("calls", outcomes=OUTCOMES, searching=True).partition(_ROWS_HERE)
        connection = visit.request.connection
        with suppress(ConnectionError):
            await connection.begin(200, pages.headers(more={"X-Accel-Buffering": "no"}))
            await connection.send(head.encode())
            try:
                count, older = await _send_matches(visit, search, before, size)
                ending = visit.render("search_end", count=count, older=older, unsearched=search.unsearched)
            except ProxyError as error:
                ending = visit.render("search_end", problem=explained(error, viewer))
            await connection.send((ending + foot).encode())
        return None
    finally:
        searches.remove(search)


async def _send_matches(visit: Visit, search: TextSearch, before: int, size: int) -> tuple[int, int | None]:
    """Return how many were sent and, if they filled the page, the last one's index."""
    count, began, standing = 0, time.monotonic(), visit.viewer.identity.standing
    async with aclosing(search.backwards(before, size)) as stretches:
        async for indexes in stretches:
            if standing.revoked or standing.expired:
                raise ConnectionAbortedError
            found = [call async for call in calls_at(visit.log, indexes[: _PAGE - count])][::-1]
            # The blank is what finds out that the browser has left, and keeps an ingress from giving up.
            await visit.request.connection.send(visit.render("rows", calls=found).encode() if found else b" ")
            if (count := count + len(found)) == _PAGE:
                return count, found[-1].index
            await asyncio.sleep((time.monotonic() - began) * _REST * visit.parts.is_relaying())
            began = time.monotonic()
    return count, None
