"""The HTTP front. Nothing is read from an MCP request's body until its token has been checked."""

import math
from collections.abc import Callable, Mapping
from typing import cast

import structlog
from aiohttp import web

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.sources import Unreachable
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts import guard, http_request
from mcp_audit_proxy.fronts.bulk import Bulk, Room
from mcp_audit_proxy.fronts.challenges import A2A_PATH, CARD_PATH, METADATA_PATH, Challenges
from mcp_audit_proxy.fronts.connection import Connection
from mcp_audit_proxy.fronts.guard import Guard
from mcp_audit_proxy.fronts.http_sink import HttpSink, WholeResponse
from mcp_audit_proxy.fronts.legacy_sse import SseFront
from mcp_audit_proxy.fronts.listener import Listener
from mcp_audit_proxy.fronts.operation import HEALTH_PATHS, Operation
from mcp_audit_proxy.fronts.passage import Passage
from mcp_audit_proxy.gateway.client import Answer, Headers, refusal_answer
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import (
    FORBIDDEN,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    UNAUTHORIZED,
    UNAVAILABLE,
    Refusal,
)
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.upstreams.agent import AgentUpstream

log = structlog.get_logger()

SSE_PATH = "/sse"


class HttpFront:
    def __init__(
        self,
        settings: Settings,
        authenticator: Authenticator,
        gateway: Gateway,
        endpoints: Mapping[str, Endpoint],
        agent: Callable[[], Endpoint | None],
        operation: Operation,
    ) -> None:
        """`endpoints` maps what follows the MCP path."""
        self._limit = settings.max_frame_bytes
        self.mcp_path = settings.mcp_path.rstrip("/")
        self._bulk = Bulk(settings.buffer_bytes)
        self._guard = Guard(settings)
        self._passage = Passage(settings) if settings.pass_paths else None
        self._challenges = Challenges(settings)
        self._authenticator = authenticator
        self._gateway = gateway
        self._endpoints = endpoints
        self._agent = agent
        self._operation = operation
        self._sse = SseFront(gateway, authenticator)
        self.listener = Listener(settings, settings.port, self._handle)
        self.admin = (
            None if settings.admin_port is None else Listener(settings, settings.admin_port, self._handle_admin)
        )

    async def start(self) -> None:
        for listener in filter(None, (self.listener, self.admin)):
            await listener.start()

    def prepare_reload(self, settings: Settings) -> Callable[[], None]:
        """Return the step that takes up new settings. Only this one can fail, with ProxyError."""
        certificate, passage = self.listener.load_certificate(), Passage(settings) if settings.pass_paths else None

        def apply() -> None:
            self._guard, self._passage = Guard(settings), passage
            for listener in filter(None, (self.listener, self.admin)):
                listener.certificate = certificate

        return apply

    async def close(self) -> None:
        await self._sse.close()
        for listener in filter(None, (self.listener, self.admin)):
            await listener.close()

    async def _handle_admin(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path.rstrip("/")
        if self._operation.takes(path):
            return await self._operation.serve(request, path, self._guard)
        return WholeResponse(await self._operation.health(path) if path in HEALTH_PATHS else self._not_found(), ())

    def _is_operators(self, request: web.BaseRequest, path: str) -> bool:
        """A server behind us may have a console or metrics of its own, which `pass_paths` then leads to."""
        if path in HEALTH_PATHS:
            return True
        passed = self._passage and self._passage.takes(request.rel_url.raw_path)
        is_mcp = path.startswith(self.mcp_path) and path.removeprefix(self.mcp_path) in self._endpoints
        return self._operation.takes(path) and not passed and not is_mcp

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, headers = request.rel_url.raw_path.rstrip("/"), request.headers
        if path != self.mcp_path and not self.admin and self._is_operators(request, path):
            return await self._handle_admin(request)
        if objection := self._guard.objection(headers.get("Host"), origin := headers.get("Origin")):
            return WholeResponse(self._turn_away(objection[0], Refusal(FORBIDDEN, objection[1], 403)), ())
        extra = guard.cross_origin(origin, request) if origin else ()
        try:
            if path == A2A_PATH and self._agent():
                return await self._admit(request, A2A_PATH[1:], extra, legacy=False)
            legacy = path.startswith(SSE_PATH) and self.mcp_path != SSE_PATH
            if legacy or path.startswith(self.mcp_path):
                name = path[len(SSE_PATH if legacy else self.mcp_path) :]
                # An upstream's name is told only to those with a token.
                if name in self._endpoints or (self.mcp_path and name.startswith("/")):
                    return await self._admit(request, name, extra, legacy=legacy)
            return await self._other_path(request, path, extra)
        except Exception:
            log.exception("a request failed")
            return WholeResponse(_whole(Refusal(INTERNAL_ERROR, "the proxy failed; see its log", 500)), extra)

    async def _other_path(self, request: web.BaseRequest, path: str, extra: Headers) -> web.StreamResponse:
        if path == CARD_PATH and (endpoint := self._agent()) and isinstance(agent := endpoint.primary, AgentUpstream):
            return WholeResponse(self._challenges.agent_card(request, agent.card), extra)
        metadata = self._challenges.metadata(request) if f"{path}/".startswith(f"{METADATA_PATH}/") else None
        if self._passage and self._passage.takes(request.rel_url.raw_path):
            try:
                answer = await self._passage.relay(request)
                # Our challenges point here, whether or not the primary has metadata of its own.
                if answer.status != 404 or not metadata:
                    return WholeResponse(answer, ())
            except Refusal as refusal:
                return WholeResponse(self._turn_away("passed_path", refusal), extra)
        return WholeResponse(metadata or self._not_found(), extra)

    async def _admit(self, request: web.BaseRequest, name: str, extra: Headers, *, legacy: bool) -> web.StreamResponse:
        if request.method == "OPTIONS":
            return WholeResponse(Answer(204, b"", [("Allow", guard.METHODS)]), extra)
        secret, user = http_request.credential(request)
        refusal = None
        try:
            if not (identity := await self._authenticator.identify(secret) if secret else None):
                return WholeResponse(self._challenge(request, presented=bool(secret)), extra)
            if user is not None:
                identity = await self._authenticator.delegate(identity, user)
        except Refusal as no_such_user:
            refusal = no_such_user
        except ProxyError as error:
            return WholeResponse(self._cannot_check(error), extra)
        assert identity
        connection = cast(Connection, request.protocol)
        connection.sink = sink = HttpSink(request, connection, identity, extra, connection.transport is None)
        try:
            answer = await self._serve(request, name, secret, sink, refusal, legacy=legacy)
        finally:
            connection.sink = None
            if sink.room:
                sink.room.shrink_to(0)
        if answer is None:
            assert sink.response is not None
            return sink.response
        if answer.lacking:
            extra = [*extra, self._challenges.header(request, "insufficient_scope", answer.lacking, identity.scopes)]
        return WholeResponse(answer, extra)

    async def _serve(
        self, request: web.BaseRequest, name: str, secret: str, sink: HttpSink, refusal: Refusal | None, *, legacy: bool
    ) -> Answer | None:
        body, caller, posted = b"", http_request.caller_of(request, sink.identity), request.method == "POST"
        if posted and not (body := http_request.read_now(request, self._limit)):
            sink.room = Room(self._bulk, sink.identity.tenant.id)
            try:
                body = await http_request.read(request, self._limit, sink.room)
            except Refusal as too_large_or_cut:
                refusal = too_large_or_cut
        # Looked up only now, since a reload may have come while the body was arriving.
        if not (endpoint := self._endpoints.get(name) or (self._agent() if name == A2A_PATH[1:] else None)):
            return self._not_found()
        if refusal := refusal or (http_request.objection(request, endpoint) if posted else None):
            refusal.raw_id = frames.outer_id(body) or refusal.raw_id
            size = len(body) or request.content_length or request.content.total_bytes
            return await self._gateway.refuse(endpoint, caller, refusal, body, size=size)
        if legacy:
            return await self._sse.serve(request, lambda: self._endpoints.get(name, endpoint), caller, body, sink)
        if endpoint.forwards_headers:
            caller.headers = http_request.without(secret, caller.headers)
        if posted:
            return await self._gateway.post(endpoint, caller, body, sink)
        return await self._gateway.visit(request.method, endpoint, caller, sink)

    def _challenge(self, request: web.BaseRequest, *, presented: bool) -> Answer:
        reason = "the token is unknown, expired or revoked" if presented else "send `Authorization: Bearer TOKEN`"
        answer = self._turn_away("bad_token" if presented else "no_token", Refusal(UNAUTHORIZED, reason, 401))
        answer.headers = [*answer.headers, self._challenges.header(request, "invalid_token" if presented else None)]
        return answer

    def _cannot_check(self, error: ProxyError) -> Answer:
        # Not a 401, which would have clients throw good tokens away.
        refusal = Refusal(UNAVAILABLE, "the token cannot be checked now", 503)
        if isinstance(error, Unreachable):
            refusal.retry_seconds = math.ceil(error.retry_seconds)
        else:
            log.error("a token could not be checked", reason=str(error))
        return self._turn_away("unchecked_token", refusal)

    def _turn_away(self, reason: str, refusal: Refusal) -> Answer:
        self._gateway.tally.count(reason)
        return _whole(refusal)

    def _not_found(self) -> Answer:
        return _whole(Refusal(INVALID_REQUEST, f"nothing is served here; try {self.mcp_path or '/'}", 404))


def _whole(refusal: Refusal) -> Answer:
    return refusal_answer(refusal, b"null")
