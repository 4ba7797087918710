"""A client with a single two-way line, as on stdio or HTTP+SSE, played as a Streamable HTTP client.

Such a client knows nothing of sessions, headers, statuses or resumption, so they are all kept here. Each
request that it makes gets an answer with its own id.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

from multidict import CIMultiDict

from mcp_audit_proxy.gateway.client import Answer, Headers, Sink
from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import UPSTREAM_FAILED, Frame, Refusal, fields
from mcp_audit_proxy.protocol.headers import Mirrors, mirrors_of, request_headers
from mcp_audit_proxy.protocol.sse import Event
from mcp_audit_proxy.tasks import Tasks

_RESUME_SECONDS = 0.25
_RELISTEN_SECONDS = (0.25, 1, 5, 30)
_INITIALIZED = frames.own_frame("notifications/initialized")


class Peer(Protocol):
    """Where the line's frames go: the gateway, or a remote proxy."""

    async def exchange(self, method: str, headers: CIMultiDict[str], body: bytes, sink: Sink) -> Answer | None: ...

    async def refuse(self, refusal: Refusal, size: int) -> Answer:
        """Answer a frame that was too large to be kept."""


class _Trip:
    """The sink of one exchange. It passes on all but the answer, which it keeps."""

    def __init__(self, deliver: Callable[[bytes], Awaitable[None]], request: Frame | None) -> None:
        self._deliver = deliver
        self._request = request
        self.gone = False
        self.on_gone: Callable[[], None] | None = None
        self.status = 0
        self.headers: Headers = ()
        self.event_id: bytes | None = None
        self.response: Frame | None = None
        self.page = b""

    async def open(self, status: int, headers: Headers, *, lone: bool) -> None:
        self.status, self.headers = status, headers

    async def send(self, frame: bytes | None, event: Event | None) -> None:
        self.event_id = (event and event.id) or self.event_id
        if not frame or self.gone:
            return
        try:
            parsed = frames.parse(frame)
        except Refusal:
            self.page = frame
            return
        if parsed.method is None and self._request and not self.response:
            self.response = parsed
            if self.on_gone:
                # Nothing more is wanted of a stream that its server leaves open.
                asyncio.get_running_loop().call_soon(self.leave)
        elif parsed.method or parsed.id is not None or self.status < 400:
            await self._deliver(frame)

    def leave(self) -> None:
        self.gone = True
        if self.on_gone:
            self.on_gone()


class Line:
    def __init__(self, peer: Peer, deliver: Callable[[bytes], Awaitable[None]]) -> None:
        self._peer = peer
        self._deliver = deliver
        self._tasks = Tasks()
        self._trips: dict[_Trip, Frame | None] = {}
        self._cancelled: set[Any] = set()
        self._turn: asyncio.Task[None] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._reopening: asyncio.Task[None] | None = None
        self._greeting: Frame | None = None
        self._session: str | None = None
        self._version: str | None = None
        self._mirrors: dict[str, Mirrors] = {}
        self._awaited: dict[Any, int] = {}
        self._closed = False

    @property
    def busy(self) -> bool:
        """Whether any request but a subscription is still to be answered."""
        return bool(self._awaited)

    def receive(self, body: bytes) -> asyncio.Task[None]:
        """Take a frame. An `initialize` or a notification is dealt with before whatever follows it."""
        try:
            frame = frames.parse(body)
        except Refusal:
            return self._tasks.spawn(self._reject(body))
        is_request = frame.method is not None and frame.id is not None
        if is_request and frame.method != "subscriptions/listen":
            self._awaited[frame.id] = self._awaited.get(frame.id, 0) + 1
        earlier = self._turn if frame.method and self._turn and not self._turn.done() else None
        task = self._tasks.spawn((self._ask if is_request else self._tell)(frame, earlier))
        if frame.method == "initialize" or (frame.method and not is_request):
            self._turn = task
        return task

    def refuse(self, refusal: Refusal, size: int) -> None:
        async def answer() -> None:
            await self._deliver((await self._peer.refuse(refusal, size)).body)

        self._tasks.spawn(answer())

    def hang_up(self) -> None:
        """The client has gone."""
        self._closed = True
        for trip in list(self._trips):
            trip.leave()
        if self._listening and None not in self._trips.values():
            self._listening.cancel()

    async def close(self) -> None:
        """See the calls in flight to their ends, and then end the session."""
        self.hang_up()
        await self._tasks.finish()
        if self._session:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._go("DELETE", None, b"", quietly=True), 2)

    async def _go(
        self, method: str, frame: Frame | None, body: bytes, *, resume_at: bytes | None = None, quietly: bool = False
    ) -> _Trip:
        mirrors = self._mirrors.get(str(frame.params.get("name")), {}) if frame and frame.modern else {}
        headers = request_headers(frame if method == "POST" else None, self._version, mirrors)
        if self._session and not (frame and frame.method == "initialize"):
            headers["Mcp-Session-Id"] = self._session
        if resume_at:
            headers["Last-Event-ID"] = resume_at.decode(errors="replace")
        trip = _Trip(_drop if quietly else self._deliver, frame if frame and frame.method else None)
        trip.gone, trip.event_id = self._closed and method != "DELETE", resume_at
        self._trips[trip] = frame
        try:
            if answer := await self._peer.exchange(method, headers, body, trip):
                # The client did not ask for the session's own stream, so is not told that it failed.
                await trip.open(502 if answer.status == 200 and not frame else answer.status, answer.headers, lone=True)
                await trip.send(answer.body, None)
        finally:
            del self._trips[trip]
        return trip

    async def _reject(self, body: bytes) -> None:
        """The peer refuses it too, and records that."""
        if answer := await self._peer.exchange("POST", request_headers(None, None, {}), body, _Trip(_drop, None)):
            await self._deliver(answer.body)

    async def _ask(self, request: Frame, earlier: asyncio.Task[None] | None) -> None:
        try:
            if earlier:
                await asyncio.wait([earlier])
            session = self._session
            trip = await self._go("POST", request, request.raw)
            if session and not request.modern and request.method != "initialize" and await self._lost(trip, session):
                # The session was lost, so nothing ran. Its client could not know, and would never open another.
                await self._reopen(session)
                trip = await self._go("POST", request, request.raw)
            while not trip.response and trip.event_id and trip.status == 200 and self._awaits(request, trip):
                await asyncio.sleep(_RESUME_SECONDS)
                trip = await self._go("GET", request, b"", resume_at=trip.event_id)
            if trip.response or (trip.status != 202 and self._awaits(request, trip)):
                await self._deliver(self._answer(request, trip))
        finally:
            if (left := self._awaited.pop(request.id, 1) - 1) > 0:
                self._awaited[request.id] = left
            self._cancelled.discard(request.id)

    async def _lost(self, trip: _Trip, session: str) -> bool:
        """TypeScript servers answer 400 to an unknown session. Only a ping tells that from a refused call."""
        if trip.status != 400:
            return trip.status == 404
        if self._session != session:
            return False
        ping = frames.own_frame("ping", {}, secrets.randbits(52))
        return (await self._go("POST", ping, ping.raw, quietly=True)).status in (400, 404)

    def _awaits(self, request: Frame, trip: _Trip) -> bool:
        return not trip.gone and not self._closed and request.id not in self._cancelled

    def _answer(self, request: Frame, trip: _Trip) -> bytes:
        if not (response := trip.response):
            page = " ".join(trip.page[:200].decode(errors="replace").split())
            reason = "ended without an answer" if trip.status == 200 else f"answered with HTTP {trip.status} {page}"
            return frames.error_frame(request.raw_id, UPSTREAM_FAILED, f"the server {reason}".strip())
        if request.method == "initialize" and response.result:
            self._greeting = request
            self._adopt(trip)
        elif request.method == "tools/list" and request.modern:
            for tool in map(fields, response.result.get("tools") or ()):
                self._mirrors[str(tool.get("name"))] = mirrors_of(tool.get("inputSchema"))
        return response.raw if response.id == request.id else splice.edit(response.raw, {"id": request.raw_id})

    def _adopt(self, trip: _Trip) -> None:
        assert trip.response
        self._session = CIMultiDict(trip.headers).get("Mcp-Session-Id")
        self._version = str(trip.response.result.get("protocolVersion"))

    async def _tell(self, frame: Frame, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        if frame.method == "notifications/cancelled":
            for trip, request in list(self._trips.items()):
                if (
                    request
                    and request.method
                    and request.id is not None
                    and request.id == frame.params.get("requestId")
                ):
                    self._cancelled.add(request.id)
                    if request.modern:
                        trip.leave()
                        return
        await self._go("POST", frame, frame.raw, quietly=True)
        if frame.method == _INITIALIZED.method:
            self._listen_again()

    async def _reopen(self, lost: str) -> None:
        async def initialize(greeting: Frame) -> None:
            trip = await self._go("POST", greeting, greeting.raw, quietly=True)
            if trip.response and trip.response.result:
                self._adopt(trip)
                await self._tell(_INITIALIZED, None)

        if self._session == lost and self._greeting and (not self._reopening or self._reopening.done()):
            self._reopening = self._tasks.spawn(initialize(self._greeting))
        if self._reopening:
            await asyncio.wait([self._reopening])

    def _listen_again(self) -> None:
        if not self._closed and (not self._listening or self._listening.done()):
            self._listening = self._tasks.spawn(self._listen())

    async def _listen(self) -> None:
        event_id, failures = None, 0
        while not self._closed:
            session = self._session
            trip = await self._go("GET", None, b"", resume_at=event_id)
            if self._closed or (400 <= trip.status < 500 and session == self._session):
                return
            event_id = trip.event_id if session == self._session else None
            failures = 0 if trip.status == 200 else min(failures + 1, len(_RELISTEN_SECONDS) - 1)
            await asyncio.sleep(_RELISTEN_SECONDS[failures])


async def _drop(_: bytes) -> None:
    """For an exchange that the client did not ask for, or expects no answer to."""
