"""One request of a viewer who has signed in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mcp_audit_proxy.console import pages
from mcp_audit_proxy.console.viewer import Problem, Viewer
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.gateway.client import Answer
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.plugin import Keeper, Service

_MAX_NAMES = 200


@dataclass
class Parts:
    """What the pages are made from."""

    log: Log
    keepers: Mapping[str, Keeper]
    services: Mapping[str, Service]
    anchor_names: Sequence[str]
    is_relaying: Callable[[], bool]
    searches: set[object] = field(default_factory=set)


@dataclass
class Visit:
    parts: Parts
    request: Request
    viewer: Viewer
    links: pages.Links

    @property
    def log(self) -> Log:
        return self.parts.log

    def text(self, parameter: str) -> str | None:
        """An empty field of a form asks for nothing."""
        return self.request.query.get(parameter) or None

    def number(self, parameter: str) -> int | None:
        if (text := self.text(parameter)) and not (text.isascii() and text.isdigit() and len(text) < 16):
            raise Problem(400, f"“{parameter}” must be a number.")
        return int(text) if text else None

    @property
    def namespace_name(self) -> str | None:
        """The one that the page is about. Only an admin's can be about all."""
        name = self.text("namespace") or (None if self.viewer.is_admin else self.viewer.identity.namespace.name)
        if not self.viewer.sees(name):
            raise Problem(403, "Your token shows only its own namespace.")
        return name

    async def namespace(self) -> Namespace | None:
        if (name := self.namespace_name) is None:
            return None
        if not (found := await self.log.namespaces.find(name)):
            raise Problem(404, f"There is no namespace “{name}”.", "Names are exact, in letter case too.")
        return found

    async def namespace_names(self) -> list[str]:
        """The first of those that the viewer can choose."""
        return sorted(one.name for one in await self.log.namespaces.all() if self.viewer.sees(one.name))[:_MAX_NAMES]

    async def note_reading(self, namespace: Namespace | None, what: str, call_id: str | None = None) -> None:
        """Payloads are shown only once this has returned."""
        fields = members({"what": what, **({"of": call_id} if call_id else {})})
        chain = namespace or self.log.namespaces.system
        await self.log.ledger.append(Record(chain, "read", fields, members(self.viewer.actor)))

    def render(self, template: str, **values: Any) -> str:
        return pages.render(template, link=self.links, viewer=self.viewer, **values)

    def page(self, template: str, status: int = 200, /, **values: Any) -> Answer:
        return pages.html(self.render(template, **values), status)
