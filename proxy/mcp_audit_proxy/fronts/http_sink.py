"""A streamed HTTP answer. Each event leaves as it arrives, and a quiet stream is kept alive."""

import time
from collections.abc import Callable

from aiohttp import web

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.gateway.client import Headers
from mcp_audit_proxy.protocol import sse
from mcp_audit_proxy.protocol.sse import Event

KEEP_ALIVE_SECONDS = 10


class HttpSink:
    __slots__ = ("_extra", "_lone", "_request", "_written_at", "gone", "identity", "on_gone", "response")

    def __init__(self, request: web.BaseRequest, identity: Identity, extra: Headers) -> None:
        self._request = request
        self.identity = identity
        self._extra = extra
        self.gone = request.transport is None
        self.on_gone: Callable[[], None] | None = None
        self.response: web.StreamResponse | None = None
        self._lone = False
        self._written_at = 0.0

    async def open(self, status: int, headers: Headers, *, lone: bool) -> None:
        self._lone = lone
        self.response = response = web.StreamResponse(status=status, headers=[*headers, *self._extra])
        response.headers.setdefault("Content-Type", "application/json" if lone else "text/event-stream")
        response.headers.setdefault("Cache-Control", "no-cache, no-transform")
        response.headers["X-Accel-Buffering"] = "no"
        self._written_at = time.monotonic()
        try:
            await response.prepare(self._request)
        except ConnectionError:
            self.lose()

    async def send(self, frame: bytes | None, event: Event | None) -> None:
        if event:
            await self._write(event.raw if frame is None or frame is event.data else event.with_data(frame))
        elif frame:
            await self._write(frame if self._lone else sse.render(frame))

    async def keep_alive(self, now: float) -> None:
        """Never waits: a client that is behind has no need of more bytes."""
        transport = self._request.transport
        quiet = self.response is not None and now - self._written_at >= KEEP_ALIVE_SECONDS
        if quiet and transport and not transport.get_write_buffer_size():
            # White space before a JSON body is still JSON.
            await self._write(b" " if self._lone else sse.KEEP_ALIVE)

    def cut(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    def lose(self) -> None:
        if not self.gone:
            self.gone = True
            if self.on_gone:
                self.on_gone()

    async def _write(self, data: bytes) -> None:
        if self.response is not None and not self.gone:
            self._written_at = time.monotonic()
            try:
                await self.response.write(data)
            except ConnectionError:
                self.lose()
