"""Finds the calls whose frames hold a text."""

from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import CallFilter, CallSummary, among, calls_at
from mcp_audit_proxy.evidence.contents import CALL_KINDS, contents
from mcp_audit_proxy.evidence.needle import Needle
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, members

# A call's records are seldom further apart than this many matches.
_REMEMBERED = 50_000
_STRETCH = 999

_Choose = Callable[[list[str]], Awaitable[dict[str, int]]]


class TextSearch:
    def __init__(self, log: Log, text: str, wanted: CallFilter) -> None:
        self._log = log
        self._needle = Needle(text)
        self._wanted = wanted
        self._seen: OrderedDict[str, None] = OrderedDict()
        self.unsearched = 0
        """Records that were erased, or of which only a digest was kept."""

    async def record(self, actor: Mapping[str, Any], chain: Namespace | None = None) -> None:
        """The term is not recorded, nor what the other filters were given, since any may be what is to be erased."""
        filters = [name.removesuffix("_us") for name, value in asdict(self._wanted).items() if value is not None]
        await self._log.ledger.append(
            Record(chain or self._log.namespaces.system, "search", members({"filters": filters}), members(actor))
        )

    async def newest(self, limit: int, size: int) -> AsyncIterator[CallSummary]:
        """As `newest_calls`. Without a limit, each is given as soon as it is found."""
        if limit:
            found: list[int] = []
            async with aclosing(self.backwards(size, size)) as stretches:
                while len(found) < limit and (indexes := await anext(stretches, None)) is not None:
                    found += indexes
            for indexes in scan.in_parts(sorted(found[:limit])):
                async for call in calls_at(self._log, indexes):
                    yield call
        elif scope := await self._scope(size, size):
            async for indexes in self._matches(*scope, size):
                async for call in calls_at(self._log, sorted(indexes)):
                    yield call

    async def backwards(self, before: int, size: int) -> AsyncGenerator[list[int], None]:
        """The indexes of the matching calls that began before a record, newest first. A list may be empty."""
        if not (scope := await self._scope(before, size)):
            return
        only, choose, start = scope
        early: list[int] = []
        while size > start:
            low = await self._stretch_before(size, only)
            async for indexes in self._matches(only, choose, max(start, low), size):
                early += indexes
            # A result may match long after its call began, and the calls in between come first.
            yield sorted((idx for idx in early if idx >= low), reverse=True)
            early, size = [idx for idx in early if idx < low], low

    async def is_in_call(self, call_id: str) -> bool:
        query = "SELECT idx, leaf, sealed FROM entries e JOIN records USING (idx) WHERE e.call = ?"
        for idx, text, sealed in await self._log.database.fetch(query, call_id):
            payload = await self._log.open(scan.read_leaf(idx, text), sealed)
            if payload and self._needle.is_in(payload.frame):
                return True
        return False

    async def _stretch_before(self, end: int, only: Namespace | None) -> int:
        if not only:
            return end - _STRETCH
        query = "SELECT idx FROM entries WHERE ns = ? AND idx < ? ORDER BY idx DESC LIMIT 1 OFFSET ?"
        return next((idx for (idx,) in await self._log.database.fetch(query, only.id, end, _STRETCH - 1)), 0)

    async def _scope(self, before: int, size: int) -> tuple[Namespace | None, _Choose, int] | None:
        log, wanted, only = self._log, self._wanted, None
        if wanted.namespace is not None and not (only := await log.namespaces.find(wanted.namespace)):
            return None
        # There is no end to go by, since a call that began in time may have ended later.
        start, _ = await scan.span_of(log.database, size, wanted.since_us, None)
        return only, await among(log, wanted, before), start

    async def _matches(self, only: Namespace | None, choose: _Choose, start: int, end: int) -> AsyncIterator[list[int]]:
        seen = self._seen
        async for page in contents(self._log, only, start, end):
            found, hidden = [], []
            for one in page:
                if one.kind not in CALL_KINDS or not one.call or one.call in seen:
                    continue
                if one.payload and one.payload.frame and self._needle.is_in(one.payload.frame):
                    found.append(one.call)
                    seen[one.call] = None
                elif one.hides_frame:
                    hidden.append(one.call)
            while len(seen) > _REMEMBERED:
                seen.popitem(last=False)
            if hidden:
                # What is erased can no longer be found by its namespace's name or its labels, and is then not counted.
                concerned = (await choose(hidden)).keys()
                self.unsearched += sum(call in concerned for call in hidden)
            if found:
                yield list((await choose(found)).values())
