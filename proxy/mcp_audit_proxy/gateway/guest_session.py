"""The proxy as one namespace's client of a guest. It speaks whichever era the guest does."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from multidict import CIMultiDict

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.protocol import frames, methods
from mcp_audit_proxy.protocol.frames import METHOD_NOT_FOUND, Frame, Refusal
from mcp_audit_proxy.protocol.headers import Mirrors, request_headers
from mcp_audit_proxy.protocol.methods import IMPLEMENTATION, LEGACY_VERSIONS, OWN_META
from mcp_audit_proxy.upstreams.base import Failure, Message, Outbound, Reply, Sender, Stream, Upstream

_RESUME_SECONDS = 0.25


class Forgotten(Failure):
    """The guest turned the session away, so nothing ran."""


class GuestSession:
    def __init__(self, upstream: Upstream, identity: Identity, on_notice: Callable[[str], None]) -> None:
        self._upstream = upstream
        self._identity = identity
        self._on_notice = on_notice
        self.ids = itertools.count(1)
        self.id: str | None = None
        self.version: str | None = None
        self.modern = False

    async def open(self) -> Frame:
        """Return the guest's answer to `initialize` or `server/discover`. Raises Refusal."""
        # Over HTTP the modern era saves a session. On a pipe a probe can cost a process, or never be answered.
        first, second = (self._discover, self._initialize)[:: 1 if self._upstream.speaks_http else -1]
        try:
            return await first()
        except Refusal as refusal:
            if not isinstance(refusal, _Declined):
                raise
            return await second()

    async def ask(self, method: str, params: Mapping[str, Any]) -> Frame:
        """Make a request of our own, and return the response."""
        request = self._own(method, params)
        reply = await self.send(request, {})
        message = reply.message
        if reply.stream:
            stream = GuestStream(self, reply.stream)
            try:
                while (message := await stream.next()) and not (message.frame and message.frame.method is None):
                    pass
            finally:
                stream.close()
        if not message or not message.frame:
            raise _Declined(f'upstream "{self._upstream.name}" answered {method} with HTTP {reply.status}', ran=False)
        if method == "initialize":
            self.id = reply.session
        return message.frame

    async def send(self, frame: Frame, mirrors: Mirrors, call: Outbound | None = None) -> Reply:
        """Send a frame that is already in the guest's era. `call` is the client's request behind it."""
        headers = request_headers(frame, self.version, mirrors) if self._upstream.speaks_http else CIMultiDict()
        outbound = Outbound(self._identity, self.id, headers, frame, {})
        if call:
            outbound.call_id, outbound.on_late_answer = call.call_id, call.on_late_answer
            headers.update({name: call.headers[name] for name in methods.TRACE_HEADERS if name in call.headers})
        try:
            reply = await self._upstream.send(outbound)
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            reply = Reply(404)
        if self.id is not None and await self._means_forgotten(reply.status, frame):
            if reply.stream:
                reply.stream.close()
            raise Forgotten(f'upstream "{self._upstream.name}" answered with HTTP {reply.status}', ran=False)
        return reply

    async def tell(self, frame: Frame) -> None:
        """Send a notification or an answer, if the guest can still be reached."""
        with suppress(Refusal):
            if stream := (await self.send(frame, {})).stream:
                stream.close()

    async def notices(self) -> Stream | None:
        """Open the stream on which the guest announces changes, if it has one."""
        if not self.modern:
            return await self.resume(None)
        wanted = dict.fromkeys(methods.CHANGE_FILTERS.values(), True)
        return (await self.send(self._own("subscriptions/listen", {"notifications": wanted}), {})).stream

    async def resume(self, event_id: bytes | None) -> Stream | None:
        headers = request_headers(None, self.version, {})
        if event_id:
            headers["Last-Event-ID"] = event_id.decode(errors="replace")
        reply = await self._upstream.listen(Sender(self._identity, self.id, headers))
        if reply.status == 404 and self.id is not None:
            raise Forgotten(f'upstream "{self._upstream.name}" forgot its session', ran=bool(event_id))
        return reply.stream

    async def take(self, frame: Frame) -> bool:
        """Deal with what is meant for us as the client. Return False if it is for the real one."""
        if frame.method and frame.id is not None:
            refused = frames.error_frame(frame.raw_id, METHOD_NOT_FOUND, "Method not found")
            await self.tell(frames.parse(frames.result_frame(frame.raw_id, {}) if frame.method == "ping" else refused))
        elif frame.method in methods.CHANGE_FILTERS:
            self._on_notice(frame.method)
        else:
            return False
        return True

    async def end(self) -> None:
        if self.id is not None:
            with suppress(Refusal, TimeoutError):
                async with asyncio.timeout(1):
                    await self._upstream.end_session(
                        Sender(self._identity, self.id, request_headers(None, self.version, {}))
                    )

    async def _means_forgotten(self, status: int, frame: Frame) -> bool:
        """TypeScript servers answer 400 to an unknown session. Only a ping tells that from a refused call."""
        if status != 400 or frame.method == "ping":
            return status in (400, 404)
        try:
            await self.ask("ping", {})
        except Refusal as refusal:
            return isinstance(refusal, Forgotten)
        return False

    def _own(self, method: str, params: Mapping[str, Any]) -> Frame:
        return frames.own_frame(method, {**params, "_meta": OWN_META} if self.modern else params, next(self.ids))

    async def _discover(self) -> Frame:
        self.modern = True
        welcome = await self.ask("server/discover", {})
        if methods.MODERN_VERSION not in (welcome.result.get("supportedVersions") or ()):
            raise _Declined(f'upstream "{self._upstream.name}" speaks no version of MCP that we do', ran=False)
        return welcome

    async def _initialize(self) -> Frame:
        self.modern = False
        greeting = {"protocolVersion": LEGACY_VERSIONS[-1], "capabilities": {}, "clientInfo": IMPLEMENTATION}
        welcome = await self.ask("initialize", greeting)
        if welcome.error_code is not None:
            raise _Declined(f'upstream "{self._upstream.name}" refused to initialize', ran=False)
        self.version = str(welcome.result.get("protocolVersion"))
        await self.tell(frames.own_frame("notifications/initialized"))
        return welcome


class _Declined(Failure):
    """The guest is there, and may yet speak the other era."""


class GuestStream:
    """A guest's stream with our own business taken out. Its events' ids mean nothing to the client, so we resume."""

    def __init__(self, session: GuestSession, stream: Stream) -> None:
        self._session = session
        self._stream = stream
        self._event_id: bytes | None = None
        self.answered = False

    async def next(self) -> Message | None:
        while not self.answered:
            if not (message := await self._stream.next()):
                if not await self._resume():
                    break
                continue
            if message.event and message.event.id:
                self._event_id = message.event.id
            if (frame := message.frame) and not await self._session.take(frame):
                self.answered = frame.method is None
                return Message(frame, message.edits)
        return None

    def close(self) -> None:
        self._stream.close()

    async def _resume(self) -> bool:
        if not self._event_id or self._session.modern:
            return False
        await asyncio.sleep(_RESUME_SECONDS)
        if resumed := await self._session.resume(self._event_id):
            self._stream.close()
            self._stream = resumed
        return resumed is not None
