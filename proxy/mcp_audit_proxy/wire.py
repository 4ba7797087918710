"""A connection that carries HTTP/1.1, on either side of the proxy. It reads only as fast as it is asked to."""

import asyncio
from typing import cast

from mcp_audit_proxy.protocol.http import Reader

_MAX_UNREAD_BYTES = 256 << 10


class Wire(asyncio.Protocol):
    def __init__(self, *, requests: bool) -> None:
        self.reader = Reader(requests=requests)
        self.closed = False
        self.failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None
        self._reading = True
        self.tap: asyncio.Transport | None = None
        """Where reading is paused."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.tap = self.tap or self.transport

    def data_received(self, data: bytes) -> None:
        reader = self.reader
        reader.buffer += data
        if (arrival := self._arrival) and not arrival.done():
            arrival.set_result(None)
        if len(reader.buffer) > _MAX_UNREAD_BYTES:
            self._regulate()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self.failure = True, exc
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def arrival(self) -> asyncio.Future[None]:
        """Done when more has come or the connection has closed, which it must not have yet."""
        if not self._reading:
            self._regulate()
        self._arrival = self._loop.create_future()
        return self._arrival

    async def piece(self) -> bytes:
        """The next of the body, or nothing at its end. Raises Malformed."""
        reader = self.reader
        while not reader.ended:
            if piece := reader.piece(closed=self.closed):
                # A connection that is not read is not seen to close either.
                self._regulate()
                return piece
            if not (reader.ended or reader.buffer or self.closed):
                await self.arrival()
        return b""

    def _regulate(self) -> None:
        wanted = len(self.reader.buffer) <= _MAX_UNREAD_BYTES
        if wanted != self._reading and self.tap and not self.tap.is_closing():
            self._reading = wanted
            (self.tap.resume_reading if wanted else self.tap.pause_reading)()
