"""One URL: a primary upstream, relayed, plus the tools and prompts of its guests.

A guest's names are `GUEST__name`, so adding one renames nothing. The built-ins keep their names. Whatever
of the primary's would collide is renamed, so that no upstream can capture another's calls or memory writes.
"""

from collections.abc import Sequence

import orjson

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.gateway.definitions import listed_tools
from mcp_audit_proxy.gateway.guest import Guest, settle
from mcp_audit_proxy.gateway.guest_view import GuestView
from mcp_audit_proxy.protocol import splice
from mcp_audit_proxy.protocol.frames import METHOD_NOT_FOUND, Frame, fields
from mcp_audit_proxy.protocol.methods import LISTS
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream


class Endpoint:
    def __init__(
        self, primary: Upstream, builtins: Sequence[BuiltinUpstream] = (), guests: Sequence[Guest] = ()
    ) -> None:
        """`builtins` may include the primary."""
        self.primary = primary
        self.guests = guests
        self.merges = bool(builtins or guests)
        self.forwards_headers = primary.speaks_http
        self._builtins = builtins
        self._owners: dict[str, Upstream] = {name: builtin for builtin in builtins for name in builtin.definitions}
        self._guests = {guest.name: guest for guest in guests}
        self._prefix = f"{primary.name}__"

    def describe(self) -> str:
        return " + ".join(dict.fromkeys(upstream.name for upstream in (self.primary, *self.guests, *self._builtins)))

    def host_for(self, identity: Identity) -> Upstream:
        """The upstream that holds this caller's session: the primary, unless the caller may use only a built-in."""
        if self.primary.scope in identity.scopes:
            return self.primary
        return next((builtin for builtin in self._builtins if builtin.scope in identity.scopes), self.primary)

    def guests_of(self, identity: Identity) -> Sequence[Guest]:
        return self.guests if Guest.scope in identity.scopes else ()

    def owner_of(self, kind: str, public: str) -> tuple[Upstream, str]:
        """The upstream that a name leads to, and the name there. A guest looks its own up."""
        if kind == "tools" and (builtin := self._owners.get(public)):
            return builtin, public
        if "__" not in public:
            return self.primary, public
        if guest := self._guests.get(public.partition("__")[0]):
            return guest, public
        return self.primary, public.removeprefix(self._prefix) if self._is_taken(kind, public) else public

    def wake_guests(self, identity: Identity) -> None:
        """Have them start while the primary does."""
        for guest in self.guests_of(identity):
            guest.view(identity).refresh_if_due()

    async def dress_opening(self, identity: Identity, response: Frame) -> Edits:
        """Advertise what only the guests have, and add their instructions."""
        if not self.merges or not response.result:
            return {}
        views = await self._views(identity)
        declared = fields(response.result.get("capabilities"))
        capabilities: Edits = {}
        for kind in LISTS:
            # A guest that has not answered yet may turn out to have either.
            if any(kind == "tools" or kind in view.offers or view.fetching for view in views.values()):
                capabilities[kind] = {"listChanged": b"true"}
            elif kind == "tools" and declared.get(kind) is None and self._builtin_tools(identity):
                capabilities[kind] = b"{}"
        result: Edits = {"capabilities": capabilities} if capabilities else {}
        if told := [
            f"For the names that begin {name}__:\n{v.instructions}" for name, v in views.items() if v.instructions
        ]:
            own = response.result.get("instructions")
            result["instructions"] = orjson.dumps("\n\n".join([own, *told] if isinstance(own, str) and own else told))
        if views and "cacheScope" in response.result:
            result |= {"cacheScope": b'"private"', "ttlMs": b"0"}
        return {"result": result} if result else {}

    async def dress_list(
        self, identity: Identity, kind: str, response: Frame, *, first_page: bool, modern: bool
    ) -> Edits:
        """Show a caller all that it may call and nothing else. The guests' entries join the first page."""
        host = self.host_for(identity)
        if not (self.guests or (kind == "tools" and (self.merges or host.restricted))):
            return {}
        added = []
        for view in (await self._views(identity)).values() if first_page else ():
            view.shown = True
            added += view.lists[kind].texts
        added += self._builtin_tools(identity) if first_page and kind == "tools" else []
        result: Edits = {"cacheScope": b'"private"'} if modern else {}
        if modern and (self.guests or not response.result):
            result["ttlMs"] = b"0"
        if response.error_code == METHOD_NOT_FOUND and (added or self.guests_of(identity)):
            result |= {"resultType": b'"complete"'} if modern else {}
            return {"error": None, "result": result | {kind: splice.array(added)}}
        if not isinstance(response.result.get(kind), list):
            return {}
        own = [
            splice.edit(text, {"name": orjson.dumps(self._prefix + name)})
            if name and self._is_taken(kind, name)
            else text
            for name, text in (() if host in self._builtins else listed_tools(response, kind))
            if kind != "tools" or host.allows(name or "")
        ]
        return {"result": result | {kind: splice.array(own + added)}}

    async def _views(self, identity: Identity) -> dict[str, GuestView]:
        guests = self.guests_of(identity)
        await settle(guests, identity)
        return {guest.name: guest.view(identity) for guest in guests}

    def _builtin_tools(self, identity: Identity) -> list[bytes]:
        return [text for one in self._builtins if one.scope in identity.scopes for text in one.definitions.values()]

    def _is_taken(self, kind: str, name: str) -> bool:
        while name.startswith(self._prefix):
            name = name.removeprefix(self._prefix)
        guest, separator, _ = name.partition("__")
        return (kind == "tools" and name in self._owners) or bool(separator and guest in self._guests)
