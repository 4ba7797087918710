"""Messages waiting for one client. A slow client loses notifications, and never holds up the others."""

import asyncio
from collections.abc import Callable

from msgspec import Struct, field

from mcp_audit_proxy.protocol.frames import Refusal
from mcp_audit_proxy.upstreams.base import Message

_MAX_WAITING = 10_000
_MAX_WAITING_BYTES = 16 << 20


class Mailbox(Struct, eq=False, kw_only=True):
    on_close: Callable[[], None] | None = None
    messages: list[Message] = field(default_factory=list)
    ended: bool = False
    _bytes: int = 0
    _failure: Refusal | None = None
    _waiter: asyncio.Future[None] | None = None

    def put(self, message: Message) -> None:
        if frame := message.frame:
            if frame.method and (len(self.messages) >= _MAX_WAITING or self._bytes >= _MAX_WAITING_BYTES):
                return
            self._bytes += len(frame.raw)
        self.messages.append(message)
        self._wake()

    def end(self, failure: Refusal | None = None) -> None:
        if not self.ended:
            self.ended = True
            self._failure = failure
            self._wake()

    async def peek(self) -> Message | None:
        while not self.messages:
            if self._failure:
                raise self._failure
            if self.ended:
                return None
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.messages[0]

    async def next(self) -> Message | None:
        if message := await self.peek():
            del self.messages[0]
            self._bytes -= len(message.frame.raw) if message.frame else 0
        return message

    def close(self) -> None:
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()
        self.ended = True

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
