"""The HTTP front. Nothing is read from an MCP request's body until its token has been checked."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

import structlog

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.sources import Unreachable
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts import guard, http_request
from mcp_audit_proxy.fronts.bulk import Bulk, Room
from mcp_audit_proxy.fronts.challenges import A2A_PATH, CARD_PATH, METADATA_PATH, Challenges
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.fronts.guard import Guard
from mcp_audit_proxy.fronts.http_request import Knock
from mcp_audit_proxy.fronts.http_sink import HttpSink
from mcp_audit_proxy.fronts.legacy_sse import SseFront
from mcp_audit_proxy.fronts.listener import Listener
from mcp_audit_proxy.fronts.operation import HEALTH_PATHS, Operation
from mcp_audit_proxy.gateway.client import Answer, Caller, refusal_answer
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import FORBIDDEN, INVALID_REQUEST, UNAUTHORIZED, UNAVAILABLE, Refusal
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.upstreams.agent import AgentUpstream

if TYPE_CHECKING:
    from mcp_audit_proxy.fronts.passage import Passage

log = structlog.get_logger()

SSE_PATH = "/sse"
_AGENT = A2A_PATH[1:]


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
        self._passage = _passage_for(settings)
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
        certificate, passage = self.listener.load_certificate(), _passage_for(settings)

        def apply() -> None:
            self._guard, self._passage = Guard(settings), passage
            for listener in filter(None, (self.listener, self.admin)):
                listener.certificate = certificate

        return apply

    async def close(self) -> None:
        await self._sse.close()
        for listener in filter(None, (self.listener, self.admin)):
            await listener.close()

    async def _handle_admin(self, request: Request) -> Answer | None:
        path = request.path.rstrip("/")
        if self._operation.takes(path):
            return await self._operation.serve(request, path, self._guard)
        return await self._operation.health(path) if path in HEALTH_PATHS else self._not_found()

    def _is_operators(self, request: Request, path: str) -> bool:
        """A server behind us may have a console or metrics of its own, which `pass_paths` then leads to."""
        if path in HEALTH_PATHS:
            return True
        passed = self._passage and self._passage.takes(request.path)
        is_mcp = path.startswith(self.mcp_path) and path.removeprefix(self.mcp_path) in self._endpoints
        return self._operation.takes(path) and not passed and not is_mcp

    def _handle(self, request: Request) -> Awaitable[Answer | None]:
        if (knock := request.knock) and knock.guard is self._guard:
            return self._serve(request, knock)
        return self._route(request)

    async def _route(self, request: Request) -> Answer | None:
        path, headers, request.extra = request.path.rstrip("/"), request.headers, ()
        if path != self.mcp_path and not self.admin and self._is_operators(request, path):
            return await self._handle_admin(request)
        if objection := self._guard.objection(headers.get("Host"), origin := headers.get("Origin")):
            return self._turn_away(objection[0], Refusal(FORBIDDEN, objection[1], 403))
        request.extra = guard.cross_origin(origin, request) if origin else ()
        legacy = path.startswith(SSE_PATH) and self.mcp_path != SSE_PATH
        name = path[len(SSE_PATH if legacy else self.mcp_path) :]
        # An upstream's name is told only to those with a token.
        may_exist = name in self._endpoints or (self.mcp_path and name.startswith("/"))
        if path == A2A_PATH and self._agent():
            name = _AGENT
        elif not (may_exist and (legacy or path.startswith(self.mcp_path))):
            return await self._other_path(request, path)
        if request.method == "OPTIONS":
            return Answer(204, b"", [("Allow", guard.METHODS)])
        request.knock = self._knock(request, name, legacy=legacy)
        return await self._serve(request, request.knock)

    def _knock(self, request: Request, name: str, *, legacy: bool) -> Knock:
        forwarded = name in self._endpoints and self._endpoints[name].forwards_headers
        return Knock.of(request, self._guard, name, legacy=legacy, forwarded=forwarded)

    async def _other_path(self, request: Request, path: str) -> Answer:
        if path == CARD_PATH and (endpoint := self._agent()) and isinstance(agent := endpoint.primary, AgentUpstream):
            return self._challenges.agent_card(request, agent.card)
        metadata = self._challenges.metadata(request) if f"{path}/".startswith(f"{METADATA_PATH}/") else None
        if self._passage and self._passage.takes(request.path):
            try:
                answer = await self._passage.relay(request)
            except Refusal as refusal:
                return self._turn_away("passed_path", refusal)
            # Our challenges point here, whether or not the primary has metadata of its own.
            if answer.status != 404 or not metadata:
                request.extra = ()
                return answer
        return metadata or self._not_found()

    async def _serve(self, request: Request, knock: Knock) -> Answer | None:
        refusal = None
        try:
            if not (identity := await self._authenticator.identify(knock.secret) if knock.secret else None):
                return self._challenge(request, presented=bool(knock.secret))
            if knock.user is not None:
                identity = await self._authenticator.delegate(identity, knock.user)
        except Refusal as no_such_user:
            refusal = no_such_user
        except ProxyError as error:
            return self._cannot_check(error)
        assert identity
        connection, body = request.connection, b""
        connection.sink = sink = HttpSink(connection, identity, connection.closed)
        try:
            if request.method == "POST" and not (body := connection.reader.small_body(self._limit)):
                sink.room = Room(self._bulk, identity.tenant.id)
                try:
                    body = await http_request.read(request, self._limit, sink.room)
                except Refusal as too_large_or_cut:
                    refusal = too_large_or_cut
            passing = self._pass_on(request, knock, body, sink, refusal)
            answer = await passing if passing else self._not_found()
        finally:
            # The connection's next request may be another tenant's, by way of an ingress.
            connection.sink, sink.gone = None, True
            if sink.room:
                sink.room.shrink_to(0)
        if answer and answer.lacking:
            challenge = self._challenges.header(request, "insufficient_scope", answer.lacking, identity.scopes)
            answer.headers = [*answer.headers, challenge]
        return answer

    def _pass_on(
        self, request: Request, knock: Knock, body: bytes, sink: HttpSink, refusal: Refusal | None
    ) -> Awaitable[Answer | None] | None:
        """None if there is no such endpoint."""
        name, posted = knock.name, request.method == "POST"
        if knock.guard is not self._guard:
            # A reload came while the body was arriving.
            knock = self._knock(request, name, legacy=knock.legacy)
        if not (endpoint := self._agent() if name == _AGENT else self._endpoints.get(name)):
            return None
        caller = Caller(sink.identity, knock.headers, knock.session_id, knock.label, knock.client)
        if refusal := refusal or (Refusal(*knock.objection) if posted and knock.objection else None):
            refusal.raw_id = frames.outer_id(body) or refusal.raw_id
            size = len(body) or request.connection.reader.length or (self._limit + 1 if refusal.status == 413 else 0)
            return self._gateway.refuse(endpoint, caller, refusal, body, size=size)
        if knock.legacy:
            return self._sse.serve(request, self._latest(name, endpoint), caller, body, sink)
        if posted:
            return self._gateway.post(endpoint, caller, body, sink)
        return self._gateway.visit(request.method, endpoint, caller, sink)

    def _latest(self, name: str, endpoint: Endpoint) -> Callable[[], Endpoint]:
        return lambda: self._endpoints.get(name, endpoint)

    def _challenge(self, request: Request, *, presented: bool) -> Answer:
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
        return refusal_answer(refusal)

    def _not_found(self) -> Answer:
        return refusal_answer(Refusal(INVALID_REQUEST, f"nothing is served here; try {self.mcp_path or '/'}", 404))


def _passage_for(settings: Settings) -> "Passage | None":
    if not settings.pass_paths:
        return None
    from mcp_audit_proxy.fronts.passage import Passage

    return Passage(settings)
