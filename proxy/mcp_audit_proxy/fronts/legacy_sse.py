"""The HTTP+SSE front (2024-11-05): a GET for all that the server says, and a POST for each frame of the client's."""

import asyncio
import secrets
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from mcp_audit_proxy.fronts.gateway_peer import GatewayPeer
from mcp_audit_proxy.fronts.http_sink import HttpSink
from mcp_audit_proxy.fronts.line import Line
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


class SseFront:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # Only whoever opened a stream can post to it.
        self._open: dict[tuple[str, str, str], _Open] = {}

    async def serve(
        self, request: web.BaseRequest, endpoint: Callable[[], Endpoint], caller: Caller, body: bytes, sink: HttpSink
    ) -> Answer | None:
        identity = caller.identity
        if request.method == "GET":
            await self._hold(request, endpoint, caller, sink)
            return None
        if request.method != "POST" or not (line_id := request.query.get(_PARAMETER)):
            return Answer(405, b"", [("Allow", "GET")])
        if not (found := self._open.get((identity.namespace.id, identity.principal, line_id))):
            refusal = Refusal(UNKNOWN_SESSION, "there is no such stream; connect again", 404)
            return await self._gateway.refuse(endpoint(), caller, refusal, body)
        # The token may have been refreshed, and the stream then lives on by the new one.
        found.peer.identity = found.sink.identity = identity
        found.line.receive(body)
        return Answer(202)

    def end_all(self) -> None:
        for one in self._open.values():
            one.ended.set()

    async def _hold(
        self, request: web.BaseRequest, endpoint: Callable[[], Endpoint], caller: Caller, sink: HttpSink
    ) -> None:
        identity, line_id, ended = caller.identity, secrets.token_hex(16), asyncio.Event()
        peer = GatewayPeer(self._gateway, endpoint, identity, caller.label or line_id, caller.client)
        line, key = (
            Line(peer, lambda frame: sink.send(frame, None)),
            (identity.namespace.id, identity.principal, line_id),
        )
        self._open[key] = _Open(line, peer, sink, ended)
        sink.on_gone, sink.is_busy = ended.set, lambda: line.busy
        # A query alone leads back to this very URL, under whatever prefix an ingress has put in front.
        user = {"user": request.query["user"]} if "user" in request.query else {}
        where = f"?{request.rel_url.with_query({_PARAMETER: line_id, **user}).raw_query_string}"
        try:
            await sink.open(200, (), lone=False)
            await sink.send(None, sse.Event(sse.render(where.encode(), b"endpoint")))
            if not sink.gone:
                await ended.wait()
        finally:
            del self._open[key]
        await line.close()
