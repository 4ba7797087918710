"""The Streamable HTTP front. Nothing is read from a request's body until its token has been checked."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import structlog
from aiohttp import web
from multidict import CIMultiDict

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts.guard import Guard
from mcp_audit_proxy.fronts.http_sink import HttpSink, WholeResponse
from mcp_audit_proxy.gateway.client import Answer, Caller, Headers, refusal_answer
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import (
    FORBIDDEN,
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    UNAUTHORIZED,
    UNAVAILABLE,
    Refusal,
)
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.tasks import Tasks

log = structlog.get_logger()

_MAX_LABEL_LENGTH = 200
_MAX_HEADER_BYTES = 65_536
_TEND_SECONDS = 0.25
# Another charset would let the upstream read other text than the proxy did.
_JSON_TYPE = re.compile(r'application/json\s*(;\s*charset="?utf-?8"?\s*)?;?', re.IGNORECASE)
_SINGLE_HEADERS = ("Mcp-Method", "Mcp-Name", "MCP-Protocol-Version", "Content-Type")
_METHODS = "GET, POST, DELETE"


class _Connection(web.RequestHandler):
    sink: HttpSink | None = None

    def connection_lost(self, exc: BaseException | None) -> None:
        """Tell the sink that its client has gone, and leave it to the gateway what that should stop."""
        if self.sink:
            self.sink.lose()
        super().connection_lost(exc)

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp runs its parser again after each read of a body, which only a paused parser needs."""
        if self._reading_paused:
            super().resume_reading(resume_parser)


class HttpFront:
    def __init__(
        self,
        settings: Settings,
        authenticator: Authenticator,
        gateway: Gateway,
        endpoints: Mapping[str, Endpoint],
        unready: Callable[[], str | None],
    ) -> None:
        """`endpoints` maps paths. `unready` says why calls would be refused now, if they would."""
        self._settings = settings
        self._limit = settings.max_frame_bytes
        self._guard = Guard([*settings.allowed_hosts, settings.host], settings.allowed_origins)
        self._authenticator = authenticator
        self._gateway = gateway
        self._endpoints = endpoints
        self._unready = unready
        self._server = web.Server(self._handle)
        self._listener: asyncio.Server | None = None
        self._chores = Tasks()

    async def start(self) -> int:
        """Begin to listen, and return the port."""
        host, port = self._settings.host, self._settings.port
        loop = asyncio.get_running_loop()
        options: dict[str, Any] = {"access_log": None, "max_field_size": _MAX_HEADER_BYTES}
        connection = partial(_Connection, self._server, loop=loop, **options)
        try:
            self._listener = await loop.create_server(connection, host, port, backlog=1024)
        except OSError as error:
            raise ProxyError(f"cannot listen on {host}:{port}: {error.strerror}", "choose another --port") from None
        self._chores.every(_TEND_SECONDS, self._tend)
        return int(self._listener.sockets[0].getsockname()[1])

    async def close(self) -> None:
        await self._chores.cancel()
        if self._listener:
            self._listener.close()
        self._server.pre_shutdown()
        await self._server.shutdown(timeout=2)

    async def _tend(self) -> None:
        now = time.monotonic()
        for connection in self._server.connections:
            if (sink := cast(_Connection, connection).sink) and not sink.identity.valid:
                sink.cut()
            elif sink:
                await sink.keep_alive(now)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except Exception:
            log.exception("a request failed")
            return _respond(refusal_answer(Refusal(INTERNAL_ERROR, "the proxy failed; see its log", 500), b"null"))

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        path, headers = request.rel_url.raw_path.rstrip("/"), request.headers
        endpoint = self._endpoints.get(path)
        if path in ("/healthz", "/readyz"):
            problem = path == "/readyz" and self._unready()
            return web.json_response({"status": problem or "ok"}, status=503 if problem else 200)
        origin = headers.get("Origin")
        if objection := self._guard.objection(headers.get("Host"), origin):
            self._authenticator.turn_away(objection[0])
            return _respond(refusal_answer(Refusal(FORBIDDEN, objection[1], 403), b"null"))
        extra = _cross_origin(origin, request) if origin else ()
        if request.method == "OPTIONS":
            return _respond(Answer(204, b"", [("Allow", _METHODS)]), extra)
        if not endpoint and not path.startswith("/mcp/"):
            return _respond(_not_found(), extra)
        scheme, _, secret = headers.get("Authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        try:
            identity = await self._authenticator.identify(secret) if secret else None
        except ProxyError as error:
            log.error("a token could not be checked", reason=str(error))
            return _respond(refusal_answer(Refusal(UNAVAILABLE, "tokens cannot be checked now", 503), b"null"), extra)
        if identity is None:
            return _respond(self._challenge(presented=bool(secret)), extra)
        if not endpoint:
            return _respond(_not_found(), extra)
        connection = cast(_Connection, request.protocol)
        connection.sink = sink = HttpSink(request, identity, extra, connection.transport is None)
        try:
            caller = _caller(request, identity)
            if endpoint.forwards_headers:
                caller.headers = _without(secret, headers)
            answer = await self._serve(request, endpoint, caller, sink)
        finally:
            connection.sink = None
        if answer is None:
            assert sink.response is not None
            return sink.response
        return _respond(answer, extra)

    def _challenge(self, *, presented: bool) -> Answer:
        self._authenticator.turn_away("bad_token" if presented else "no_token")
        reason = "the token is unknown, expired or revoked" if presented else "send `Authorization: Bearer TOKEN`"
        answer = refusal_answer(Refusal(UNAUTHORIZED, reason, 401), b"null")
        challenge = 'Bearer realm="mcp-audit-proxy"' + (', error="invalid_token"' if presented else "")
        answer.headers = [*answer.headers, ("WWW-Authenticate", challenge)]
        return answer

    async def _serve(
        self, request: web.BaseRequest, endpoint: Endpoint, caller: Caller, sink: HttpSink
    ) -> Answer | None:
        gateway = self._gateway
        if request.method == "POST":
            body, content = b"", request.content
            try:
                # A small body has usually arrived with its headers.
                whole = content.is_eof() and content.total_bytes <= self._limit and not content.exception()
                body = content.read_nowait() if whole else await self._read(request)
                _check_headers(request, endpoint)
            except Refusal as refusal:
                if body:
                    refusal.raw_id = frames.outer_id(body) or b"null"
                size = len(body) or request.content_length or content.total_bytes
                return await gateway.refuse(endpoint, caller, refusal, body, size=size)
            return await gateway.post(endpoint, caller, body, sink)
        if request.method == "GET":
            return await gateway.listen(endpoint, caller, sink)
        if request.method == "DELETE":
            return await gateway.end_session(endpoint, caller, sink)
        return Answer(405, b"", [("Allow", _METHODS)])

    async def _read(self, request: web.BaseRequest) -> bytes:
        content = request.content
        if (request.content_length or 0) > self._limit:
            raise frames.too_large(self._limit)
        chunks, size = [], 0
        try:
            if not content.is_eof() and "Expect" in request.headers and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            while not content.at_eof():
                chunks.append(await content.readany())
                size += len(chunks[-1])
                if size > self._limit:
                    raise frames.too_large(self._limit)
        except (ConnectionError, web.RequestPayloadError):
            raise Refusal(INVALID_REQUEST, "the request's body was cut short or badly encoded") from None
        return b"".join(chunks)


def _without(secret: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """Some clients repeat the token in a header of another name, and it must not go upstream in that."""
    if "\n".join(headers.values()).count(secret) == 1:
        return headers
    return CIMultiDict([item for item in headers.items() if secret not in item[1]])


def _caller(request: web.BaseRequest, identity: Identity) -> Caller:
    headers = request.headers
    label = (request.query.get("session") if request.rel_url.raw_query_string else None) or headers.get(
        "X-Audit-Session"
    )
    return Caller(identity, headers, headers.get("Mcp-Session-Id"), _text(label), _text(headers.get("User-Agent")))


def _text(value: str | None) -> str | None:
    if not value:
        return None
    return (value if value.isascii() else value.encode(errors="replace").decode())[:_MAX_LABEL_LENGTH]


def _check_headers(request: web.BaseRequest, endpoint: Endpoint) -> None:
    headers = request.headers
    if (kind := headers.get("Content-Type", "")) != "application/json" and not _JSON_TYPE.fullmatch(kind):
        raise Refusal(INVALID_REQUEST, "Content-Type must be application/json, in UTF-8", 415)
    # We read the first of two, and an upstream might read the last.
    for name in _SINGLE_HEADERS if endpoint.forwards_headers else ():
        if len(headers.getall(name, ())) > 1:
            raise Refusal(HEADER_MISMATCH, f"the {name} header is repeated")


def _cross_origin(origin: str, request: web.BaseRequest) -> Headers:
    headers = [
        ("Access-Control-Allow-Origin", origin),
        ("Access-Control-Expose-Headers", "Mcp-Session-Id, X-Audit-Call-Id, WWW-Authenticate"),
        ("Vary", "Origin"),
    ]
    if request.method == "OPTIONS":
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers += [("Access-Control-Allow-Methods", _METHODS), ("Access-Control-Allow-Headers", asked)]
    return headers


def _not_found() -> Answer:
    return refusal_answer(Refusal(INVALID_REQUEST, "nothing is served here; try /mcp", 404), b"null")


def _respond(answer: Answer, extra: Headers = ()) -> web.StreamResponse:
    return WholeResponse(answer, extra)
