"""HTTP answers. Each event of a stream leaves as it arrives, and a quiet stream is kept alive."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import cast

from aiohttp import HttpVersion11, web
from msgspec import Struct

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.fronts.bulk import Room
from mcp_audit_proxy.fronts.connection import Connection
from mcp_audit_proxy.gateway.client import CALL_ID_HEADER, Answer, Headers
from mcp_audit_proxy.protocol import sse
from mcp_audit_proxy.protocol.sse import Event

KEEP_ALIVE_SECONDS = 10
# From this size a body is not copied behind its head.
_LARGE_BYTES = 1 << 16
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class WholeResponse(web.StreamResponse):
    """An answer that is known in full, sent with one write.

    aiohttp's own responses weigh cookies, compression and chunking for each, which is a tenth of a call's time. So
    this has only what aiohttp asks of a response that a handler has returned.
    """

    def __init__(self, answer: Answer, extra: Headers) -> None:
        self._answer = answer
        self._extra = extra

    async def prepare(self, request: web.BaseRequest) -> None:
        status, body = self._answer.status, self._answer.body
        lines = [f"{name}: {value}\r\n" for name, value in (*self._answer.headers, *self._extra)]
        # aiohttp keeps a connection's last response for as long as the connection is idle.
        del self._answer
        if status != 204:
            lines.append(f"Content-Length: {len(body)}\r\n")
        self._keep_alive = request.keep_alive and request.version == HttpVersion11
        if not self._keep_alive:
            lines.append("Connection: close\r\n")
        fields = "".join(lines)
        if fields.count("\n") != len(lines) or fields.count("\r") != len(lines):
            raise ValueError("a header holds a line break")
        start = _STATUS_LINES.get(status) or f"HTTP/1.1 {status} \r\n"
        head, protocol = f"{start}{fields}\r\n".encode(errors="surrogateescape"), request.protocol
        if not (transport := protocol.transport) or transport.is_closing():
            raise ConnectionResetError
        if status == 204 or request.method == "HEAD":
            transport.write(head)
        elif len(body) < _LARGE_BYTES:
            transport.write(head + body)
        else:
            transport.write(head)
            await cast(Connection, protocol).in_slices(body, request.writer.write)
        if protocol.writing_paused:
            await request.writer.drain()

    async def write_eof(self, data: bytes = b"") -> None:
        """`prepare` has sent it all."""


class HttpSink(Struct, eq=False):
    _request: web.BaseRequest
    _connection: Connection
    identity: Identity
    _extra: Headers
    gone: bool
    on_gone: Callable[[], None] | None = None
    response: web.StreamResponse | None = None
    is_busy: Callable[[], bool] | None = None
    """For a stream that carries calls which were posted apart from it."""
    room: Room | None = None
    _lone: bool = False
    _written_at: float = 0.0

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

    async def tend(self, now: float) -> None:
        """Cut the stream if its token no longer holds, and keep it alive if it does. Never waits."""
        transport, standing, response = self._request.transport, self.identity.standing, self.response
        if standing.recheck and not standing.expired:
            standing.recheck()
        # Tokens are often shorter-lived than calls, so expiry ends only the streams that carry none.
        lapsed = standing.expired and response is not None and CALL_ID_HEADER not in response.headers
        lapsed = lapsed and not (self.is_busy and self.is_busy())
        quiet = response is not None and now - self._written_at >= KEEP_ALIVE_SECONDS
        if transport and ((standing.revoked and now >= standing.spared_until) or lapsed):
            transport.abort()
        elif transport and quiet and not (transport.get_write_buffer_size() or self._connection.unsent):
            # White space before a JSON body is still JSON.
            await self._write(b" " if self._lone else sse.KEEP_ALIVE)

    def lose(self) -> None:
        if not self.gone:
            self.gone = True
            if self.on_gone:
                self.on_gone()

    async def _write(self, data: bytes) -> None:
        if self.response is not None and not self.gone:
            self._written_at = time.monotonic()
            try:
                await self._connection.in_slices(data, self.response.write)
            except ConnectionError:
                self.lose()
