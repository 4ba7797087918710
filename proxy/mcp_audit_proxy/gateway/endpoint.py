"""One URL: a primary upstream, relayed, plus the tools of its guests.

The built-ins keep their names, and a primary's tool of the same name is renamed, so that no
upstream can capture memory writes. A token is shown only the tools that it may call.
"""

from collections.abc import Sequence

import orjson

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.gateway.definitions import listed_tools
from mcp_audit_proxy.protocol import splice
from mcp_audit_proxy.protocol.frames import METHOD_NOT_FOUND, Frame, fields
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream


class Endpoint:
    def __init__(self, primary: Upstream, guests: Sequence[BuiltinUpstream] = ()) -> None:
        self.primary = primary
        self.forwards_headers = primary.speaks_http
        self._guests = guests
        self._owners: dict[str, Upstream] = {name: guest for guest in guests for name in guest.definitions}
        self._prefix = f"{primary.name}__"

    def describe(self) -> str:
        return " + ".join(upstream.name for upstream in (self.primary, *self._guests))

    def host_for(self, identity: Identity) -> Upstream:
        """The upstream that holds this caller's session: the primary, if the caller may use it."""
        if self.primary.scope in identity.scopes:
            return self.primary
        return next((guest for guest in self._guests if guest.scope in identity.scopes), self.primary)

    def owner_of(self, tool: str) -> tuple[Upstream, str]:
        """The upstream that a tool's public name leads to, and the tool's name there."""
        if owner := self._owners.get(tool):
            return owner, tool
        renamed = tool.startswith(self._prefix) and self._is_taken(tool)
        return self.primary, tool.removeprefix(self._prefix) if renamed else tool

    def _is_taken(self, name: str) -> bool:
        while name.startswith(self._prefix):
            name = name.removeprefix(self._prefix)
        return name in self._owners

    def dress_opening(self, identity: Identity, response: Frame) -> Edits:
        """Advertise tools if only the guests have them."""
        capabilities = fields(response.result.get("capabilities"))
        if response.result and capabilities.get("tools") is None and self._guests_of(identity):
            return {"result": {"capabilities": {"tools": b"{}"}}}
        return {}

    def dress_tools(self, identity: Identity, response: Frame, *, first_page: bool, modern: bool) -> Edits:
        """Add the guests' tools to the first page of a list, and rename what collides with them."""
        if not self._guests or self.host_for(identity) is not self.primary:
            return {}
        added = [text for guest in self._guests_of(identity) for text in guest.definitions.values()]
        result: Edits = {"cacheScope": b'"private"'} if modern else {}
        if response.error_code == METHOD_NOT_FOUND and added:
            result |= {"resultType": b'"complete"', "ttlMs": b"0"} if modern else {}
            return {"error": None, "result": result | {"tools": splice.array(added)}}
        if not isinstance(response.result.get("tools"), list):
            return {}
        own = [
            splice.edit(text, {"name": orjson.dumps(self._prefix + name)}) if name and self._is_taken(name) else text
            for name, text in listed_tools(response)
        ]
        return {"result": result | {"tools": splice.array(own + added if first_page else own)}}

    def _guests_of(self, identity: Identity) -> list[BuiltinUpstream]:
        return [guest for guest in self._guests if guest.scope in identity.scopes]
