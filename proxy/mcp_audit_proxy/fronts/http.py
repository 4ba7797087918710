"""The HTTP front. Nothing is read from a request's body until its token has been checked."""

from collections.abc import Callable, Mapping
from typing import cast

import structlog
from aiohttp import web

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts import http_request, legacy_sse
from mcp_audit_proxy.fronts.guard import Guard
from mcp_audit_proxy.fronts.http_sink import HttpSink, WholeResponse
from mcp_audit_proxy.fronts.legacy_sse import SseFront
from mcp_audit_proxy.fronts.listener import Connection, Listener
from mcp_audit_proxy.gateway.client import Answer, Caller, Headers, Sink, refusal_answer
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import (
    FORBIDDEN,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    UNAUTHORIZED,
    UNAVAILABLE,
    UNKNOWN_SESSION,
    Refusal,
)
from mcp_audit_proxy.settings import Settings

log = structlog.get_logger()

_METHODS = "GET, POST, DELETE"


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
        self._limit = settings.max_frame_bytes
        self._guard = Guard(settings)
        self._authenticator = authenticator
        self._gateway = gateway
        self._endpoints = endpoints
        self._unready = unready
        self._sse = SseFront(gateway)
        self.listener = Listener(settings, self._handle)

    def prepare_reload(self, settings: Settings) -> Callable[[], None]:
        """Return the step that takes up new settings. Only this one can fail, with ProxyError."""
        certificate = self.listener.load_certificate()

        def apply() -> None:
            self._guard, self.listener.certificate = Guard(settings), certificate

        return apply

    async def close(self) -> None:
        self._sse.end_all()
        await self.listener.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except Exception:
            log.exception("a request failed")
            return _respond(refusal_answer(Refusal(INTERNAL_ERROR, "the proxy failed; see its log", 500), b"null"))

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        path, headers = request.rel_url.raw_path.rstrip("/"), request.headers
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
        if not path.startswith(("/mcp", "/sse")):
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
        connection = cast(Connection, request.protocol)
        connection.sink = sink = HttpSink(request, identity, extra, connection.transport is None)
        try:
            answer = await self._serve(request, path, http_request.caller_of(request, identity), secret, sink)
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
        self, request: web.BaseRequest, path: str, caller: Caller, secret: str, sink: Sink
    ) -> Answer | None:
        body, refusal = b"", None
        if request.method == "POST":
            try:
                body = http_request.read_now(request, self._limit) or await http_request.read(request, self._limit)
            except Refusal as too_large_or_cut:
                refusal = too_large_or_cut
        # Looked up only now, since a reload may have come while the body was arriving.
        legacy = path.startswith("/sse")
        if not (endpoint := self._endpoints.get(served := "/mcp" + path[4:] if legacy else path)):
            return _not_found()
        if request.method == "POST" and (refusal := refusal or http_request.objection(request, endpoint)):
            refusal.raw_id = frames.outer_id(body) or b"null"
            size = len(body) or request.content_length or request.content.total_bytes
            return await self._gateway.refuse(endpoint, caller, refusal, body, size=size)
        if legacy:
            return await self._serve_sse(request, lambda: self._endpoints.get(served, endpoint), caller, body, sink)
        if endpoint.forwards_headers:
            caller.headers = http_request.without(secret, caller.headers)
        if request.method == "POST":
            return await self._gateway.post(endpoint, caller, body, sink)
        return await self._gateway.visit(request.method, endpoint, caller, sink)

    async def _serve_sse(
        self, request: web.BaseRequest, endpoint: Callable[[], Endpoint], caller: Caller, body: bytes, sink: Sink
    ) -> Answer | None:
        if request.method == "GET":
            await self._sse.hold(endpoint, caller, sink)
            return None
        if request.method != "POST" or not (line_id := request.query.get(legacy_sse.PARAMETER)):
            return Answer(405, b"", [("Allow", "GET")])
        if not (line := self._sse.line_of(caller.identity, line_id)):
            refusal = Refusal(UNKNOWN_SESSION, "there is no such stream; connect again", 404)
            return await self._gateway.refuse(endpoint(), caller, refusal, body)
        line.receive(body)
        return Answer(202)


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
