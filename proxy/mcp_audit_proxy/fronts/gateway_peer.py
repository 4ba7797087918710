"""Takes the frames of a line along the same recorded path as any others."""

from collections.abc import Callable

from multidict import CIMultiDict

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.gateway.client import Answer, Caller, Sink
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.protocol.frames import Refusal


class GatewayPeer:
    def __init__(
        self, gateway: Gateway, endpoint: Callable[[], Endpoint], identity: Identity, label: str, client: str | None
    ) -> None:
        self._gateway = gateway
        self._endpoint = endpoint
        self.identity = identity
        self._label = label
        self._client = client

    async def exchange(self, method: str, headers: CIMultiDict[str], body: bytes, sink: Sink) -> Answer | None:
        caller = Caller(self.identity, headers, headers.get("Mcp-Session-Id"), self._label, self._client)
        if method == "POST":
            return await self._gateway.post(self._endpoint(), caller, body, sink)
        return await self._gateway.visit(method, self._endpoint(), caller, sink)

    async def refuse(self, refusal: Refusal, size: int) -> Answer:
        caller = Caller(self.identity, {}, None, self._label, self._client)
        return await self._gateway.refuse(self._endpoint(), caller, refusal, size=size)
