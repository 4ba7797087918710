"""The HTTP+SSE front (2024-11-05): a GET for all that the server says, and a POST for each frame of the client's."""

import asyncio
import secrets
from collections.abc import Callable

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.fronts.gateway_peer import GatewayPeer
from mcp_audit_proxy.fronts.line import Line
from mcp_audit_proxy.gateway.client import Caller, Sink
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.protocol import sse

PARAMETER = "sessionId"


class SseFront:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._lines: dict[tuple[str, str | None, str], tuple[Line, asyncio.Event]] = {}

    async def hold(self, endpoint: Callable[[], Endpoint], caller: Caller, sink: Sink) -> None:
        """Serve one client's stream until it leaves."""
        identity, line_id, ended = caller.identity, secrets.token_hex(16), asyncio.Event()
        peer = GatewayPeer(self._gateway, endpoint, identity, caller.label or line_id, caller.client)
        line, key = (
            Line(peer, lambda frame: sink.send(frame, None)),
            (identity.namespace.id, identity.token_id, line_id),
        )
        self._lines[key] = (line, ended)
        sink.on_gone = ended.set
        try:
            await sink.open(200, (), lone=False)
            # A query alone leads back to this very URL, under whatever prefix an ingress has put in front.
            await sink.send(None, sse.Event(sse.render(f"?{PARAMETER}={line_id}".encode(), b"endpoint")))
            if not sink.gone:
                await ended.wait()
        finally:
            del self._lines[key]
        await line.close()

    def line_of(self, identity: Identity, line_id: str) -> Line | None:
        """Only the token that opened a stream can post to it."""
        found = self._lines.get((identity.namespace.id, identity.token_id, line_id))
        return found[0] if found else None

    def end_all(self) -> None:
        for _, ended in self._lines.values():
            ended.set()
