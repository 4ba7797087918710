"""One client's connection: its requests in turn, their answers, and how far behind it is with reading them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from typing import TYPE_CHECKING

import structlog
from multidict import MultiDictProxy
from yarl import URL

from mcp_audit_proxy.gateway.client import Answer, Headers, refusal_answer
from mcp_audit_proxy.protocol.frames import INTERNAL_ERROR, INVALID_REQUEST, Refusal
from mcp_audit_proxy.protocol.http import Head, Malformed, render_head
from mcp_audit_proxy.tasks import Tasks
from mcp_audit_proxy.wire import Wire

if TYPE_CHECKING:
    from mcp_audit_proxy.fronts.http_request import Knock
    from mcp_audit_proxy.fronts.http_sink import HttpSink

log = structlog.get_logger()

# From this size a body is not copied behind its head.
_LARGE_BYTES = 1 << 16
_SLICE_BYTES = 1 << 19
_LINGER_SECONDS = 10
_CHUNKED = ("Transfer-Encoding", "chunked")
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}


class Request:
    """One object serves all the requests in a row that have the same head."""

    def __init__(self, head: Head, connection: "Connection") -> None:
        self.head = head
        self.connection = connection
        self.method, self.headers = head.method, head.headers
        try:
            target = head.target if head.target.startswith("/") else URL(head.target, encoded=True).raw_path_qs
        except ValueError:
            raise Malformed("not valid HTTP: its URL cannot be read") from None
        self.path, _, self.query_string = target.partition("#")[0].partition("?")
        self.extra: Headers = ()
        """Headers that go with any answer."""
        self.knock: Knock | None = None

    @cached_property
    def query(self) -> MultiDictProxy[str]:
        return URL.build(query_string=self.query_string, encoded=True).query

    @property
    def host(self) -> str:
        return self.headers.get("Host", "localhost")


Handler = Callable[[Request], Awaitable[Answer | None]]
"""Returns a whole answer, or None once it has streamed one."""


class Connection(Wire):
    def __init__(self, handle: Handler, others: set["Connection"], tasks: Tasks) -> None:
        super().__init__(requests=True)
        self._handle = handle
        self._others = others
        self._tasks = tasks
        self._request: Request | None = None
        self._streaming = self._last = False
        self._writable: asyncio.Event | None = None
        """Exists while the transport holds too much."""
        self._turn = asyncio.Lock()
        self.sink: HttpSink | None = None
        self.busy = False
        self.idle_since = 0.0
        self._held_back = 0
        self.backlog = 0
        """The bytes that were waiting for it at the last look."""
        self.behind_since = self.moved_at = 0.0

    @property
    def secure(self) -> bool:
        return self.transport.get_extra_info("sslcontext") is not None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._others.add(self)
        self._tasks.spawn(self._serve())
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def connection_lost(self, exc: Exception | None) -> None:
        """Tell the sink that its client has gone, and leave it to the gateway what that should stop."""
        super().connection_lost(exc)
        self._others.discard(self)
        self.resume_writing()
        if self.sink:
            self.sink.lose()

    def pause_writing(self) -> None:
        self._writable = self._writable or asyncio.Event()

    def resume_writing(self) -> None:
        if self._writable:
            self._writable.set()
            self._writable = None

    def take_no_more(self) -> None:
        self._last = True
        if not self.busy and not self.transport.is_closing():
            self.transport.close()

    def look(self, now: float) -> None:
        before, self.backlog = self.backlog, self._held_back + self.transport.get_write_buffer_size()
        if self.backlog != before:
            self.moved_at, self.behind_since = now, self.behind_since if before else now
        self.idle_since = 0 if self.busy else self.idle_since or now

    async def begin(self, status: int, headers: Headers) -> None:
        """Begin a streamed answer. Raises ConnectionError."""
        assert self._request
        head = self._head(status, headers if self._request.head.is_old else [*headers, _CHUNKED], None)
        self._streaming = True
        await self._write(head)

    async def send(self, data: bytes) -> None:
        """Go on with it, and wait if the client is behind. Raises ConnectionError."""
        assert self._request
        if self._request.head.is_old:
            await self._write(b"", data)
        elif data:
            await self._write(b"%x\r\n" % len(data), data, b"\r\n")

    async def _serve(self) -> None:
        try:
            try:
                await self._take_requests()
                unread = not self.reader.ended
            except Malformed as error:
                self._request, self._last, unread = None, True, True
                self._answer(refusal_answer(Refusal(INVALID_REQUEST, f"the request is refused: {error}", error.status)))
            if unread:
                await self._linger()
        except ConnectionError:
            pass
        finally:
            self._request, self.busy = None, False
            self.take_no_more()

    async def _take_requests(self) -> None:
        reader, task = self.reader, asyncio.current_task()
        assert task
        while not self._last:
            while not (head := reader.buffer and reader.head()):
                if self.closed:
                    return
                await self.arrival()
            if not (request := self._request) or request.head is not head:
                self._request = request = Request(head, self)
                self._last |= not head.keep_alive
            self.busy, self.idle_since = True, 0
            try:
                rest = self._answer(await self._handle(request))
            except Exception:
                log.exception("a request failed")
                if self._streaming:
                    raise ConnectionAbortedError from None
                rest = self._answer(refusal_answer(Refusal(INTERNAL_ERROR, "the proxy failed; see its log", 500)))
            if rest:
                await rest
            self.busy = False
            if self.closed or task.cancelling():
                return
            if reader.buffer:
                # One client's requests in a row must not keep the others waiting.
                await asyncio.sleep(0)

    def _answer(self, answer: Answer | None) -> Awaitable[object] | None:
        """Send an answer, or end the streamed one. Return what is left to wait for, which may raise ConnectionError."""
        request = self._request
        if answer is None:
            self._streaming = False
            return None if request and request.head.is_old else self._write(b"0\r\n\r\n")
        body = b"" if (bodiless := answer.status in (204, 304)) else answer.body
        head = self._head(answer.status, answer.headers, None if bodiless else len(body))
        if request and request.method == "HEAD":
            body = b""
        if len(body) >= _LARGE_BYTES or self.transport.is_closing():
            return self._write(head, body) if request else None
        self.transport.write(head + body)
        return self._writable.wait() if self._writable else None

    def _head(self, status: int, headers: Headers, length: int | None) -> bytes:
        reader = self.reader
        if not reader.ended:
            reader.small_body(_LARGE_BYTES)
        if self._last or not (reader.ended and reader.reusable):
            headers, self._last = [*headers, ("Connection", "close")], True
        if self._request and self._request.extra:
            headers = [*headers, *self._request.extra]
        return render_head(_STATUS_LINES.get(status) or f"HTTP/1.1 {status} ", headers, length)

    async def _write(self, before: bytes, data: bytes = b"", after: bytes = b"") -> None:
        """In slices, since a TLS transport would take everything at once, and not say what it holds."""
        pieces: Sequence[bytes | memoryview]
        if len(data) < _LARGE_BYTES:
            pieces = [before + data + after]
        else:
            view = memoryview(data)
            pieces = [before, *(view[at : at + _SLICE_BYTES] for at in range(0, len(data), _SLICE_BYTES)), after]
        size = left = sum(map(len, pieces))
        self._held_back += size
        try:
            async with self._turn:
                for piece in pieces:
                    if self.transport.is_closing():
                        raise ConnectionResetError
                    self.transport.write(piece)
                    self._held_back -= len(piece)
                    left -= len(piece)
                    if self._writable:
                        await self._writable.wait()
        finally:
            self._held_back -= left
            if 0 < left < size:
                self.transport.abort()

    async def _linger(self) -> None:
        """A client that is still sending would lose its answer to the reset that closing now would cause."""
        if not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not self.closed:
                    self.reader.buffer = b""
                    await self.arrival()
