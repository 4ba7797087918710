"""A Streamable HTTP upstream. It gets the client's headers, and its token only under `forward_token`."""

import functools
from collections import deque
from collections.abc import Sequence

from multidict import CIMultiDict

from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import Refusal
from mcp_audit_proxy.protocol.http import Head, Malformed
from mcp_audit_proxy.protocol.sse import Event, EventParser, EventTooLarge
from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.upstreams.base import Message, Outbound, Reply, Sender, Upstream, unreadable
from mcp_audit_proxy.upstreams.http_client import Response
from mcp_audit_proxy.upstreams.remote import Remote

_PER_HOP = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
        *("content-length", "content-encoding", "mcp-session-id"),
    }
)
_NOT_SENT = _PER_HOP | {"authorization", "cookie", "host", "origin", "accept-encoding", "forwarded", "x-real-ip"}
_NOT_SENT_PREFIXES = ("x-audit-", "proxy-", "x-forwarded-", "x-http-method", "x-method-", "x-original-", "x-rewrite-")
_NOT_RETURNED = _PER_HOP | {
    "date",
    "server",
    "set-cookie",
    "www-authenticate",
    "location",
    "alt-svc",
    "content-location",
}
_NOT_RETURNED_PREFIXES = ("x-audit-", "proxy-", "access-control-")


def _fold(header: str) -> str:
    """CGI-style servers read `_` and `-` in a header's name alike."""
    return header.lower().replace("_", "-")


@functools.lru_cache(maxsize=1024)
def _is_sent(header: str, configured: frozenset[str]) -> bool:
    name = _fold(header)
    return name not in configured and name not in _NOT_SENT and not name.startswith(_NOT_SENT_PREFIXES)


@functools.lru_cache(maxsize=1024)
def _is_returned(header: str) -> bool:
    name = header.lower()
    return name not in _NOT_RETURNED and not name.startswith(_NOT_RETURNED_PREFIXES)


class HttpUpstream(Upstream):
    speaks_http = True

    def __init__(self, remote: Remote, settings: UpstreamSettings, max_frame_bytes: int) -> None:
        super().__init__(remote.name, settings)
        self._remote = remote
        self._limit = max_frame_bytes
        self._own_headers = frozenset(map(_fold, settings.headers))

    async def send(self, outbound: Outbound) -> Reply:
        return await self._relay("POST", outbound, splice.edit(outbound.frame.raw, outbound.edits))

    async def listen(self, sender: Sender) -> Reply:
        return await self._relay("GET", sender, None)

    async def end_session(self, sender: Sender) -> Reply:
        return await self._relay("DELETE", sender, None)

    async def close(self) -> None:
        await self._remote.close()

    async def _relay(self, method: str, sender: Sender, body: bytes | None) -> Reply:
        headers = CIMultiDict([item for item in sender.headers.items() if _is_sent(item[0], self._own_headers)])
        if method != "GET":
            headers.popall("Last-Event-ID", None)
        if sender.session is not None:
            headers["Mcp-Session-Id"] = sender.session
        if self.settings.forward_token and sender.identity.bearer:
            headers["Authorization"] = f"Bearer {sender.identity.bearer}"
        response = await self._remote.request(method, self.alias(sender.identity.namespace), headers, body)
        reply = await read_reply(self._remote, response, self._limit, posted=body is not None)
        if self.settings.forward_token:
            challenges = response.head.headers.getall("WWW-Authenticate", ())
            reply.headers = [*reply.headers, *(("WWW-Authenticate", challenge) for challenge in challenges)]
        return reply


async def read_reply(remote: Remote, response: Response, max_frame_bytes: int, *, posted: bool) -> Reply:
    status, (headers, session, streams) = response.head.status, _returned(response.head)
    reply = Reply(status, headers=headers, session=session)
    if streams:
        reply.stream = EventStream(remote, response, max_frame_bytes)
    elif body := response.small_body(max_frame_bytes) or await _read_body(remote, response, max_frame_bytes):
        try:
            reply.message = Message(frames.parse(body))
        except Refusal as refusal:
            if status == 200 and posted:
                raise unreadable(remote.name, refusal, body) from None
            reply.body = body
    return reply


@functools.lru_cache(maxsize=128)
def _returned(head: Head) -> tuple[Sequence[tuple[str, str]], str | None, bool]:
    """The headers for the client, the session's id, and whether a stream follows."""
    kept = tuple(item for item in head.headers.items() if _is_returned(item[0]) and "\r" not in item[1])
    return kept, head.headers.get("Mcp-Session-Id"), is_stream(head)


def is_stream(head: Head) -> bool:
    return head.has_body and "text/event-stream" in head.headers.get("Content-Type", "").lower()


async def _read_body(remote: Remote, response: Response, limit: int) -> bytes:
    chunks, size = [], 0
    try:
        while chunk := await response.piece():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise unreadable(remote.name, frames.too_large(limit))
    except Malformed as error:
        raise remote.dropped(error) from None
    finally:
        response.close()
    return b"".join(chunks)


class EventStream:
    def __init__(self, remote: Remote, response: Response, max_frame_bytes: int) -> None:
        self._remote = remote
        self._response = response
        self._limit = max_frame_bytes
        # The limit is on the frame; the event adds its field names.
        self._parser = EventParser(max_frame_bytes + 1024)
        self._events: deque[Event] = deque()

    async def next_event(self) -> Event | None:
        try:
            while not self._events:
                if not (chunk := await self._response.piece()):
                    return None
                self._events.extend(self._parser.feed(chunk))
        except EventTooLarge:
            raise unreadable(self._remote.name, frames.too_large(self._limit)) from None
        except Malformed as error:
            raise self._remote.dropped(error) from None
        return self._events.popleft()

    async def next(self) -> Message | None:
        # An HTTP+SSE server announces where to post, which would lead the client around the proxy.
        if not (event := await self.next_event()) or event.name == b"endpoint":
            return None
        try:
            return Message(frames.parse(event.data) if event.data else None, {}, event)
        except Refusal as refusal:
            # A lenient client might still find a result in it, and that would have left unrecorded.
            if b"{" in event.data and (event.name == b"message" or b"jsonrpc" in event.data):
                raise unreadable(self._remote.name, refusal, event.data) from None
            return Message(None, {}, event)

    def close(self) -> None:
        self._response.close()
