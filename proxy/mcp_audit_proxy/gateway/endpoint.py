"""One URL: a primary upstream, relayed, plus the tools and prompts of its guests.

A guest's names are `GUEST__name`, so adding one renames nothing. The built-ins keep their names. Whatever
of the primary's would collide is renamed, so that no upstream can capture another's calls or memory writes.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import orjson

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.access.policy import Policy
from mcp_audit_proxy.gateway import binding
from mcp_audit_proxy.gateway.definitions import Definitions, listed_tools
from mcp_audit_proxy.gateway.guest import Guest, settle
from mcp_audit_proxy.gateway.guest_view import GuestView
from mcp_audit_proxy.protocol import splice
from mcp_audit_proxy.protocol.frames import METHOD_NOT_FOUND, Frame, fields
from mcp_audit_proxy.protocol.methods import LISTS
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream

if TYPE_CHECKING:
    from mcp_audit_proxy.gateway.admission import Clearance


class Endpoint:
    def __init__(
        self,
        policy: Policy,
        definitions: Definitions,
        primary: Upstream,
        builtins: Sequence[BuiltinUpstream] = (),
        guests: Sequence[Guest] = (),
    ) -> None:
        """`builtins` may include the primary."""
        self.policy = policy
        self.primary = primary
        self.guests = guests
        self.merges = bool(builtins or guests)
        self.forwards_headers = primary.speaks_http
        self.hides_frames = any(upstream.hides_some_frames for upstream in (primary, *guests))
        self.clearances: dict[Hashable, Clearance] = {}
        self._definitions = definitions
        self._builtins = builtins
        self._owners: dict[str, Upstream] = {name: builtin for builtin in builtins for name in builtin.definitions}
        self._guests = {guest.name: guest for guest in guests}
        self._prefix = f"{primary.name}__"

    def describe(self) -> str:
        return " + ".join(dict.fromkeys(upstream.name for upstream in (self.primary, *self.guests, *self._builtins)))

    def reaches(self, identity: Identity, upstream: Upstream) -> bool:
        return self.policy.reaches(identity, upstream.name, upstream.scope_for(identity.scopes))

    def host_for(self, identity: Identity) -> Upstream:
        """The upstream that holds this caller's session: the primary or, if the caller may not use that, a built-in."""
        if self.reaches(identity, self.primary):
            return self.primary
        others = self.guests_of(identity)
        return next((one for one in self._builtins if others or self.reaches(identity, one)), self.primary)

    def guests_of(self, identity: Identity) -> Sequence[Guest]:
        return [guest for guest in self.guests if self.reaches(identity, guest)]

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
        if not (self.guests or (kind == "tools" and (self.merges or self._filters(identity, host)))):
            return {}
        added = []
        for name, view in (await self._views(identity)).items() if first_page else ():
            view.shown, listing = True, view.lists[kind]
            added += self._shown(identity, self._guests[name], kind, listing.names.values(), listing.texts)
        added += self._builtin_tools(identity) if first_page and kind == "tools" else []
        result: Edits = {"cacheScope": b'"private"'} if modern else {}
        if modern and (self.guests or host.settings.pin or not response.result):
            result["ttlMs"] = b"0"
        if response.error_code == METHOD_NOT_FOUND and (added or self.guests_of(identity)):
            result |= {"resultType": b'"complete"'} if modern else {}
            return {"error": None, "result": result | {kind: splice.array(added)}}
        if not isinstance(response.result.get(kind), list):
            return {}
        entries = [] if host in self._builtins else listed_tools(response, kind)
        own = [
            splice.edit(text, {"name": orjson.dumps(self._prefix + name)})
            if name and self._is_taken(kind, name)
            else text
            for name, text in entries
        ]
        own = self._shown(identity, host, kind, [name or "" for name, _ in entries], own)
        return {"result": result | {kind: splice.array(own + added)}}

    def _filters(self, identity: Identity, upstream: Upstream) -> bool:
        return upstream.selective or bool(self.policy.rules_for(identity, upstream.name))

    def _shown(
        self, identity: Identity, upstream: Upstream, kind: str, names: Iterable[str], texts: list[bytes]
    ) -> list[bytes]:
        """An upstream's entries as this caller is to see them. `names` are the upstream's own."""
        if kind != "tools" or not self._filters(identity, upstream):
            return texts
        return [
            binding.hide(text, bound) if (bound := upstream.bound_arguments(name)) else text
            for name, text in zip(names, texts, strict=True)
            if self.policy.allows(identity, upstream.name, name)
            and not self._definitions.withholds(identity.namespace, upstream, name)
        ]

    async def _views(self, identity: Identity) -> dict[str, GuestView]:
        guests = self.guests_of(identity)
        await settle(guests, identity)
        return {guest.name: guest.view(identity) for guest in guests}

    def _builtin_tools(self, identity: Identity) -> list[bytes]:
        shown = []
        for one in self._builtins:
            own = one.definitions
            names = [
                name for name in own if self.policy.reaches(identity, one.name, one.scope_for(identity.scopes, name))
            ]
            shown += self._shown(identity, one, "tools", names, [own[name] for name in names])
        return shown

    def _is_taken(self, kind: str, name: str) -> bool:
        while name.startswith(self._prefix):
            name = name.removeprefix(self._prefix)
        guest, separator, _ = name.partition("__")
        return (kind == "tools" and name in self._owners) or bool(separator and guest in self._guests)
