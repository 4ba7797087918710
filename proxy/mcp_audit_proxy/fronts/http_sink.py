"""A streamed HTTP answer. Each event leaves as it arrives, and a quiet stream is kept alive."""

import time
from collections.abc import Callable

from msgspec import Struct
from multidict import CIMultiDict

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.fronts.bulk import Room
from mcp_audit_proxy.fronts.connection import Connection
from mcp_audit_proxy.gateway.client import CALL_ID_HEADER, Headers
from mcp_audit_proxy.protocol import sse
from mcp_audit_proxy.protocol.sse import Event

KEEP_ALIVE_SECONDS = 10


class HttpSink(Struct, eq=False):
    _connection: Connection
    identity: Identity
    gone: bool
    on_gone: Callable[[], None] | None = None
    is_busy: Callable[[], bool] | None = None
    """For a stream that carries calls which were posted apart from it."""
    room: Room | None = None
    _opened: bool = False
    _carries_call: bool = False
    _lone: bool = False
    _written_at: float = 0.0

    async def open(self, status: int, headers: Headers, *, lone: bool) -> None:
        sent = CIMultiDict(headers)
        sent.setdefault("Content-Type", "application/json" if lone else "text/event-stream")
        sent.setdefault("Cache-Control", "no-cache, no-transform")
        sent["X-Accel-Buffering"] = "no"
        self._opened, self._lone, self._carries_call = True, lone, CALL_ID_HEADER in sent
        self._written_at = time.monotonic()
        try:
            await self._connection.begin(status, list(sent.items()))
        except ConnectionError:
            self.lose()

    async def send(self, frame: bytes | None, event: Event | None) -> None:
        if event:
            await self._write(event.raw if frame is None or frame is event.data else event.with_data(frame))
        elif frame:
            await self._write(frame if self._lone else sse.render(frame))

    async def tend(self, now: float) -> None:
        """Cut the stream if its token no longer holds, and keep it alive if it does. Never waits."""
        connection, standing = self._connection, self.identity.standing
        if standing.recheck and not standing.expired:
            standing.recheck()
        # Tokens are often shorter-lived than calls, so expiry ends only the streams that carry none.
        lapsed = standing.expired and self._opened and not self._carries_call and not (self.is_busy and self.is_busy())
        if (standing.revoked and now >= standing.spared_until) or lapsed:
            connection.transport.abort()
        elif self._opened and now - self._written_at >= KEEP_ALIVE_SECONDS and not connection.backlog:
            # White space before a JSON body is still JSON.
            await self._write(b" " if self._lone else sse.KEEP_ALIVE)

    def lose(self) -> None:
        if not self.gone:
            self.gone = True
            if self.on_gone:
                self.on_gone()

    async def _write(self, data: bytes) -> None:
        if self._opened and not self.gone:
            self._written_at = time.monotonic()
            try:
                await self._connection.send(data)
            except ConnectionError:
                self.lose()
