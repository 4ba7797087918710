"""One client's connection, and how far behind it is with what it was sent."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from aiohttp import web

if TYPE_CHECKING:
    from mcp_audit_proxy.fronts.http_sink import HttpSink

_SLICE_BYTES = 1 << 19


class Connection(web.RequestHandler):
    sink: "HttpSink | None" = None
    backlog = 0
    """The bytes that were waiting for it at the last look."""
    behind_since = moved_at = 0.0
    unsent = 0
    _turn: asyncio.Lock | None = None

    def connection_lost(self, exc: BaseException | None) -> None:
        """Tell the sink that its client has gone, and leave it to the gateway what that should stop."""
        if self.sink:
            self.sink.lose()
        super().connection_lost(exc)

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp runs its parser again after each read of a body, which only a paused parser needs."""
        if self._reading_paused:
            super().resume_reading(resume_parser)

    async def in_slices(self, data: bytes, write: Callable[[memoryview], Awaitable[None]]) -> None:
        """`write` waits for the client. A TLS transport would take everything at once, and not say what it holds."""
        rest, self._turn = memoryview(data), self._turn or asyncio.Lock()
        self.unsent += len(rest)
        try:
            async with self._turn:
                while rest:
                    part, rest = rest[:_SLICE_BYTES], rest[_SLICE_BYTES:]
                    self.unsent -= len(part)
                    await write(part)
        finally:
            self.unsent -= len(rest)

    def look(self, now: float) -> None:
        before = self.backlog
        self.backlog = self.unsent + self.transport.get_write_buffer_size() if self.transport else 0
        if self.backlog != before:
            self.moved_at, self.behind_since = now, self.behind_since if before else now
