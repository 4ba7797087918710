"""The HTTP+SSE front (2024-11-05): a GET for all that the server says, and a POST for each frame of the client's."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from yarl import URL

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts import http_request
from mcp_audit_proxy.fronts.bulk import Room
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.fronts.gateway_peer import GatewayPeer
from mcp_audit_proxy.fronts.http_sink import HttpSink
from mcp_audit_proxy.fronts.line import Line
from mcp_audit_proxy.fronts.sse_mail import Credential, LineKey, Mail
from mcp_audit_proxy.gateway.client import Answer, Caller
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.protocol import sse
from mcp_audit_proxy.protocol.frames import UNKNOWN_SESSION, Refusal

_PARAMETER = "sessionId"


class _Open(NamedTuple):
    line: Line
    peer: GatewayPeer
    sink: HttpSink
    ended: asyncio.Event

    def receive(self, identity: Identity, body: bytes, room: Room | None = None) -> None:
        # The token may have been refreshed, and the stream then lives on by the new one.
        self.peer.identity = self.sink.identity = identity
        handling = self.line.receive(body)
        if room:
            handling.add_done_callback(lambda _: room.shrink_to(0))


class SseFront:
    def __init__(self, gateway: Gateway, authenticator: Authenticator) -> None:
        self._gateway = gateway
        self._authenticator = authenticator
        # Only whoever opened a stream can post to it.
        self._open: dict[LineKey, _Open] = {}
        self._mail = gateway.board and Mail(gateway.board, self._deliver)

    async def serve(
        self, request: Request, endpoint: Callable[[], Endpoint], caller: Caller, body: bytes, sink: HttpSink
    ) -> Answer | None:
        try:
            if request.method == "GET":
                await self._hold(request, endpoint, caller, sink)
                return None
            return await self._post(request, caller, body, sink)
        except Refusal as refusal:
            return await self._gateway.refuse(endpoint(), caller, refusal, body)

    async def _post(self, request: Request, caller: Caller, body: bytes, sink: HttpSink) -> Answer:
        identity = caller.identity
        if request.method != "POST" or not (line_id := request.query.get(_PARAMETER)):
            return Answer(405, b"", [("Allow", "GET")])
        key = (identity.namespace.id, identity.principal, line_id)
        if self._mail and key in self._open:
            # What the client sent earlier by way of another replica goes first.
            await self._mail.collect()
        elif self._mail and await self._mail.send(key, http_request.credential(request), body):
            return Answer(202)
        if not (found := self._open.get(key)):
            raise Refusal(UNKNOWN_SESSION, "there is no such stream; connect again", 404)
        # The call outlives this request.
        room, sink.room = sink.room, None
        found.receive(identity, body, room)
        return Answer(202)

    async def _deliver(self, key: LineKey, credential: Credential, body: bytes) -> None:
        """The frame has the rights of whoever posted it, as they are now."""
        secret, user = credential
        with suppress(ProxyError, Refusal):
            if (identity := await self._authenticator.identify(secret)) and user is not None:
                identity = await self._authenticator.delegate(identity, user)
            if identity and (found := self._open.get(key)):
                found.receive(identity, body)

    async def close(self) -> None:
        for one in self._open.values():
            one.ended.set()
        if self._mail:
            await self._mail.close()

    async def _hold(self, request: Request, endpoint: Callable[[], Endpoint], caller: Caller, sink: HttpSink) -> None:
        identity, line_id, ended = caller.identity, secrets.token_hex(16), asyncio.Event()
        peer = GatewayPeer(self._gateway, endpoint, identity, caller.label or line_id, caller.client)
        line, key = (
            Line(peer, lambda frame: sink.send(frame, None)),
            (identity.namespace.id, identity.principal, line_id),
        )
        if self._mail:
            await self._mail.open(key)
        self._open[key] = _Open(line, peer, sink, ended)
        sink.on_gone, sink.is_busy = ended.set, lambda: line.busy
        # A query alone leads back to this very URL, under whatever prefix an ingress has put in front.
        user = {"user": request.query["user"]} if "user" in request.query else {}
        where = f"?{URL.build(query={_PARAMETER: line_id, **user}).raw_query_string}"
        try:
            await sink.open(200, (), lone=False)
            await sink.send(None, sse.Event(sse.render(where.encode(), b"endpoint")))
            if not sink.gone:
                await ended.wait()
        finally:
            del self._open[key]
            if self._mail:
                self._mail.end(key)
        await line.close()
