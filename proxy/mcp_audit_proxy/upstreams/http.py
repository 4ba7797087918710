"""A Streamable HTTP upstream. It gets the client's headers but never its token, and each frame at most once."""

import functools
from collections import deque
from collections.abc import Mapping
from urllib.parse import quote

import aiohttp
import structlog
from multidict import CIMultiDict
from yarl import URL

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import Refusal
from mcp_audit_proxy.protocol.sse import Event, EventParser, EventTooLarge
from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.upstreams import template
from mcp_audit_proxy.upstreams.base import Failure, Message, Outbound, Reply, Sender, Upstream, unreadable

log = structlog.get_logger()

_CONNECT_SECONDS = 15
# Below the 5 s after which uvicorn and Node close an idle connection. A POST that meets such a
# close cannot be told from one that ran, and may not be repeated.
_IDLE_SECONDS = 4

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


@functools.lru_cache(maxsize=1024)
def _is_sent(header: str) -> bool:
    # CGI-style servers read `_` and `-` in a header's name alike.
    name = header.lower().replace("_", "-")
    return name not in _NOT_SENT and not name.startswith(_NOT_SENT_PREFIXES)


@functools.lru_cache(maxsize=1024)
def _is_returned(header: str) -> bool:
    name = header.lower()
    return name not in _NOT_RETURNED and not name.startswith(_NOT_RETURNED_PREFIXES)


class HttpUpstream(Upstream):
    speaks_http = True

    def __init__(self, name: str, settings: UpstreamSettings, max_frame_bytes: int) -> None:
        super().__init__(name, settings.timeout_seconds)
        self.per_namespace = template.is_templated(settings)
        try:
            valid = bool(URL(template.fill(settings.url or "", "name")).host)
        except ValueError:
            valid = False
        if not valid:
            raise ProxyError(f'the address of upstream "{name}" is not a valid URL')
        self._settings = settings
        self._limit = max_frame_bytes
        self._target = functools.lru_cache(maxsize=1024)(self._make_target)
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(self, outbound: Outbound) -> Reply:
        return await self._request("POST", outbound, splice.edit(outbound.frame.raw, outbound.edits))

    async def listen(self, sender: Sender) -> Reply:
        return await self._request("GET", sender, None)

    async def end_session(self, sender: Sender) -> Reply:
        return await self._request("DELETE", sender, None)

    async def close(self) -> None:
        await self._client.close()

    def _make_target(self, namespace: str) -> tuple[URL, Mapping[str, str]]:
        headers = {name: template.fill(value, namespace) for name, value in self._settings.headers.items()}
        own = {"X-Audit-Namespace": quote(namespace, safe=""), "Accept-Encoding": "identity"}
        return URL(template.fill(self._settings.url or "", namespace)), own | headers

    async def _request(self, method: str, sender: Sender, body: bytes | None) -> Reply:
        url, own = self._target(sender.identity.namespace.name)
        headers = CIMultiDict([item for item in sender.headers.items() if _is_sent(item[0])])
        headers.update(own)
        if sender.session is not None:
            headers["Mcp-Session-Id"] = sender.session
        try:
            response = await self._client.request(method, url, data=body, headers=headers, allow_redirects=False)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError) as error:
            log.warning("cannot connect", upstream=self.name, reason=_describe(error))
            raise Failure(f'upstream "{self.name}" cannot be reached', ran=False) from None
        except aiohttp.ClientError as error:
            raise _dropped(self.name, error) from None
        try:
            return await self._read_reply(response)
        except BaseException:
            response.close()
            raise

    async def _read_reply(self, response: aiohttp.ClientResponse) -> Reply:
        status, headers = response.status, response.headers
        if status in (401, 407):
            raise Failure(f'upstream "{self.name}" refused the proxy\'s credentials', ran=False)
        if 300 <= status < 400:
            target = headers.get("Location", "").partition("?")[0]
            log.warning("redirects are not followed; configure the final URL", upstream=self.name, location=target)
            raise Failure(f'upstream "{self.name}" answered with a redirect', ran=False)
        reply = Reply(status, headers=[item for item in headers.items() if _is_returned(item[0])])
        reply.session = headers.get("Mcp-Session-Id")
        if "text/event-stream" in headers.get("Content-Type", "").lower():
            reply.stream = EventStream(self.name, response, self._limit)
        elif body := await self._read_body(response):
            try:
                reply.message = Message(frames.parse(body))
            except Refusal as refusal:
                if status == 200 and response.method == "POST":
                    raise unreadable(self.name, refusal, body) from None
                reply.body = body
        return reply

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        chunks, size, content = [], 0, response.content
        try:
            while not content.at_eof():
                chunks.append(await content.readany())
                size += len(chunks[-1])
                if size > self._limit:
                    raise unreadable(self.name, frames.too_large(self._limit))
        except aiohttp.ClientError as error:
            raise _dropped(self.name, error) from None
        return b"".join(chunks)


class EventStream:
    def __init__(self, upstream: str, response: aiohttp.ClientResponse, max_frame_bytes: int) -> None:
        self._upstream = upstream
        self._response = response
        self._limit = max_frame_bytes
        # The limit is on the frame; the event adds its field names.
        self._parser = EventParser(max_frame_bytes + 1024)
        self._events: deque[Event] = deque()

    async def next(self) -> Message | None:
        try:
            while not self._events:
                if not (chunk := await self._response.content.readany()):
                    return None
                self._events.extend(self._parser.feed(chunk))
        except EventTooLarge:
            raise unreadable(self._upstream, frames.too_large(self._limit)) from None
        except aiohttp.ClientError as error:
            raise _dropped(self._upstream, error) from None
        event = self._events.popleft()
        try:
            return Message(frames.parse(event.data) if event.data else None, {}, event)
        except Refusal as refusal:
            # A lenient client might still find a result in it, and that would have left unrecorded.
            if b"{" in event.data and (event.name == b"message" or b"jsonrpc" in event.data):
                raise unreadable(self._upstream, refusal, event.data) from None
            return Message(None, {}, event)

    def close(self) -> None:
        self._response.close()


def _dropped(upstream: str, error: Exception) -> Failure:
    log.warning("connection lost", upstream=upstream, reason=_describe(error))
    return Failure(f'the connection to upstream "{upstream}" was lost', ran=True)


def _describe(error: Exception) -> str:
    # aiohttp's other errors quote the URL, which may hold a credential.
    return str(error) if isinstance(error, OSError) else type(error).__name__
