"""An upstream that knows only HTTP+SSE (2024-11-05): one stream from the server, and POSTs to a URL that it names.

That is a channel like a child's pipes, and is shared in the same way. The URL never reaches a client.
"""

import asyncio
from contextlib import suppress

from multidict import CIMultiDict
from yarl import URL

from mcp_audit_proxy.protocol.frames import UNKNOWN_SESSION, Refusal
from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.tasks import Tasks
from mcp_audit_proxy.upstreams.base import Failure, Outbound, Reply, Sender, Upstream
from mcp_audit_proxy.upstreams.channel import Receiver
from mcp_audit_proxy.upstreams.http import EventStream, is_stream
from mcp_audit_proxy.upstreams.remote import Remote

_ANNOUNCE_SECONDS = 10
# A server should accept a POST at once. One that holds it until the work is done must not hold up the next.
_IN_ORDER_SECONDS = 0.25


async def connect(remote: Remote, max_frame_bytes: int, namespace: str, receiver: Receiver) -> "SseChannel":
    stream = None
    try:
        async with asyncio.timeout(_ANNOUNCE_SECONDS):
            response = await remote.request("GET", namespace, CIMultiDict(Accept="text/event-stream"), None)
            stream = EventStream(remote, response, max_frame_bytes)
            home, _ = remote.target(namespace)
            while response.head.status == 200 and is_stream(response.head) and (event := await stream.next_event()):
                if event.name == b"endpoint":
                    url = home.join(URL(event.data.decode().strip()))
                    # Our credentials go with every POST, so it must stay on the host that they are for.
                    if url.origin() != home.origin():
                        break
                    channel, stream = SseChannel(remote, namespace, url, stream, receiver), None
                    return channel
    except (TimeoutError, ValueError):
        pass
    except Failure as failure:
        if not failure.ran:
            raise
    finally:
        if stream:
            stream.close()
    raise Failure(f'upstream "{remote.name}" did not announce a URL on its own host to post to', ran=False)


class SseChannel:
    def __init__(self, remote: Remote, namespace: str, url: URL, stream: EventStream, receiver: Receiver) -> None:
        self._remote = remote
        self._namespace = namespace
        self._url = url
        self._stream = stream
        self._receiver = receiver
        self._tasks = Tasks()
        self._last = self._tasks.spawn(asyncio.sleep(0))
        self._tasks.spawn(self._read())

    def write(self, frame: bytes) -> None:
        self._last = self._tasks.spawn(self._post(frame, self._last))

    async def close(self) -> None:
        await self._tasks.cancel()
        self._stream.close()

    async def _read(self) -> None:
        with suppress(Failure):
            while event := await self._stream.next_event():
                if event.name == b"message" and event.data:
                    self._receiver.line_received(event.data)
        self._receiver.channel_closed("closed its stream")

    async def _post(self, frame: bytes, earlier: asyncio.Task[None]) -> None:
        if not earlier.done():
            await asyncio.wait([earlier], timeout=_IN_ORDER_SECONDS)
        headers = CIMultiDict({"Content-Type": "application/json"})
        try:
            response = await self._remote.request("POST", self._namespace, headers, frame, self._url)
        except Failure as failure:
            self._receiver.undelivered(frame, failure)
            return
        response.close()
        if (status := response.head.status) >= 400:
            reason = f'upstream "{self._remote.name}" answered with HTTP {status}'
            self._receiver.undelivered(frame, Failure(reason, ran=status >= 500))
        if status == 404:
            self._receiver.channel_closed("forgot its session")


class EitherTransport(Upstream):
    """Streamable HTTP, unless the server turns `initialize` away and turns out to speak HTTP+SSE."""

    def __init__(self, settings: UpstreamSettings, streamable: Upstream, legacy: Upstream) -> None:
        super().__init__(streamable.name, settings)
        self._both = (streamable, legacy)
        self.speaks_http = settings.transport != "sse"
        self._chosen = streamable if self.speaks_http else legacy

    async def send(self, outbound: Outbound) -> Reply:
        chosen, legacy = self._chosen, self._both[1]
        reply = await chosen.send(outbound)
        if chosen is legacy or reply.status not in (400, 404, 405) or outbound.frame.modern:
            return reply
        if outbound.frame.method == "initialize" and not reply.stream:
            with suppress(Refusal):
                reply = await legacy.send(outbound)
                self._chosen, self.speaks_http = legacy, False
        elif reply.status == 405 and outbound.session is not None:
            # This session is from before a restart, when the server was known to speak HTTP+SSE.
            raise Refusal(UNKNOWN_SESSION, "the session has ended; initialize again", 404)
        return reply

    async def listen(self, sender: Sender) -> Reply:
        return await self._chosen.listen(sender)

    async def end_session(self, sender: Sender) -> Reply:
        return await self._chosen.end_session(sender)

    async def close(self) -> None:
        for upstream in reversed(self._both):
            await upstream.close()
