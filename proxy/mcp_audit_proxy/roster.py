"""The upstreams and the URLs that serve them. A reload keeps those that have not changed, and drops no call."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import urlsplit

import msgspec
import structlog

from mcp_audit_proxy.access.policy import Policy
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.gateway.guest import WAIT_SECONDS, Guest
from mcp_audit_proxy.gateway.guest_view import Hooks
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.protocol.methods import LISTS
from mcp_audit_proxy.settings import PREFIX, Settings, UpstreamSettings
from mcp_audit_proxy.tasks import Tasks, until
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream
from mcp_audit_proxy.upstreams.child import Launcher, minimal_environment
from mcp_audit_proxy.upstreams.duplex import DuplexUpstream
from mcp_audit_proxy.upstreams.instance import Recipe
from mcp_audit_proxy.upstreams.pool import Pool
from mcp_audit_proxy.upstreams.reach import check_reach

logger = structlog.get_logger()

_TEND_SECONDS = 10
_UNUSED = "not used yet"


def describe(upstream: UpstreamSettings) -> str:
    """Enough to tell what it is, without the places where credentials go."""
    if upstream.url:
        parts = urlsplit(upstream.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return upstream.command or ""


class Roster:
    def __init__(
        self,
        log: Log,
        gateway: Gateway,
        builtins: list[BuiltinUpstream],
        lookups: list[BuiltinUpstream],
        agent: Upstream | None,
        *,
        local: bool,
    ) -> None:
        """A `local` client is the operator's own: children get its environment, and it is told why they fail."""
        self._log = log
        self._gateway = gateway
        self._builtins = builtins
        self._lookups = lookups
        self._agent = agent
        self._local = local
        self._settings = Settings()
        self._approvals_announced = 0
        self._upstreams: dict[str, Upstream] = {}
        self._guests: dict[str, Guest] = {}
        self._retiring: set[Upstream] = set()
        self._tasks = Tasks()
        self._hooks = Hooks(gateway.definitions, self._tasks, gateway.announce, self._note_health)
        self.endpoints: dict[str, Endpoint] = {}
        """By what follows the MCP path. The same dict after a reload."""
        self.inner: Endpoint
        """Every upstream as a guest, for the reading of sources."""
        self.agent: Endpoint | None = None
        self.health: dict[str, str] = {}
        self.on_health: Callable[[], None] = lambda: None
        self._tasks.every(_TEND_SECONDS, self._tend)
        self._tasks.every(1, self._announce_approvals)
        self._tasks.every(1, gateway.definitions.hear_others)

    def apply(self, settings: Settings) -> None:
        """Raises ProxyError, and then nothing has changed."""
        upstreams, health = {}, {}
        for name, one in settings.upstreams.items():
            kept = self._upstreams.get(name)
            if kept and msgspec.structs.replace(kept.settings, primary=one.primary) == one:
                upstreams[name], health[name] = kept, self.health[name]
            else:
                upstreams[name], health[name] = self._build(name, one, settings)
        primary = next((upstreams[name] for name, one in settings.upstreams.items() if one.primary), None)
        guests = {
            name: (upstream is self._upstreams.get(name) and self._guests.get(name)) or Guest(upstream, self._hooks)
            for name, upstream in upstreams.items()
        }
        shown = [guest for name, guest in guests.items() if upstreams[name] is not primary]
        gone = {*self._guests.values(), *self._upstreams.values()} - {*guests.values(), *upstreams.values()}
        changed = bool(self.endpoints) and (
            shown != self.endpoints[""].guests or settings.policy != self._settings.policy
        )
        self._settings, self._upstreams, self._guests, self.health = settings, upstreams, guests, health
        self._gateway.definitions.pinned_for_all = {
            name for name, one in upstreams.items() if one.settings.pin and not one.per_namespace
        }
        self.endpoints.clear()
        endpoint = partial(Endpoint, Policy(settings), self._gateway.definitions)
        self.endpoints[""] = endpoint(primary or self._builtins[0], self._builtins, shown)
        self.inner = endpoint(
            self._builtins[0] if self._builtins else self.endpoints[""].primary, self._lookups, list(guests.values())
        )
        self.agent = endpoint(self._agent) if self._agent else None
        self.endpoints |= {f"/{one.name}": endpoint(one) for one in upstreams.values()}
        self.endpoints |= {f"/{one.name}": endpoint(one, [one]) for one in self._builtins}
        for name in {upstream.name for upstream in gone}:
            self._tasks.spawn(self._retire([upstream for upstream in gone if upstream.name == name]))
        for kind in LISTS if changed else ():
            self._gateway.announce(None, kind)

    def status(self) -> dict[str, Mapping[str, str]]:
        return {
            name: {"target": describe(one), "state": self._state(name)}
            for name, one in self._settings.upstreams.items()
        }

    def are_up(self) -> dict[Upstream, bool]:
        return {one: not self._state(name).startswith("down") for name, one in self._upstreams.items()}

    def _state(self, name: str) -> str:
        if not self._settings.upstreams[name].primary:
            return self.health[name]
        return f"down: {trouble}" if (trouble := self._upstreams[name].trouble) else "primary"

    async def close(self) -> None:
        await self._tasks.cancel()
        await _close(
            {*self._builtins, *self._lookups, *self._retiring, *self._guests.values(), *self._upstreams.values()}
        )

    def _build(self, name: str, one: UpstreamSettings, settings: Settings) -> tuple[Upstream, str]:
        limit = settings.max_frame_bytes
        if one.url:
            return self._build_remote(name, one, settings), _UNUSED
        check_reach(name, one, settings, local=self._local)
        inherited = minimal_environment(os.environ)
        if self._local:
            inherited = {variable: value for variable, value in os.environ.items() if not variable.startswith(PREFIX)}
        launcher, state = Launcher(name, one, inherited, limit, candid=self._local), _UNUSED
        if obstacle := launcher.obstacle():
            if one.primary:
                raise obstacle
            logger.warning(state := f"down: {obstacle}", upstream=name)
        return DuplexUpstream(Recipe(name, launcher, _pool(settings), limit), one), state

    def _build_remote(self, name: str, one: UpstreamSettings, settings: Settings) -> Upstream:
        # A wrapped stdio server starts sooner without these.
        from mcp_audit_proxy.upstreams import legacy_sse
        from mcp_audit_proxy.upstreams.http import HttpUpstream
        from mcp_audit_proxy.upstreams.oauth import OAuth
        from mcp_audit_proxy.upstreams.remote import Remote

        limit = settings.max_frame_bytes
        remote = Remote(name, one, OAuth(self._log, name, one), candid=self._local)
        streamable = HttpUpstream(remote, one, limit)
        if one.transport == "http" or one.forward_token:
            return streamable
        recipe = Recipe(name, partial(legacy_sse.connect, remote, limit), _pool(settings), limit)
        legacy = DuplexUpstream(recipe, one, legacy_only=True)
        return legacy_sse.EitherTransport(one, streamable, legacy)

    def _note_health(self, name: str, state: str) -> None:
        if self.health.get(name, state) != state:
            self.health[name] = state
            (logger.info if state == "up" else logger.warning)(state, upstream=name)
            self.on_health()

    async def _tend(self) -> None:
        listening = self._gateway.listening_namespaces()
        for upstream in self._upstreams.values():
            upstream.dismiss(self._log.ledger.fences.namespaces)
        for guest in list(self._guests.values()):
            await guest.tend(self._settings.child_idle_seconds, listening.__contains__)

    async def _announce_approvals(self) -> None:
        pinned = any(one.pin for one in self._settings.upstreams.values())
        pins = self._gateway.definitions.pins
        if pinned:
            await pins.refresh()
        if pins.count != self._approvals_announced:
            self._approvals_announced = pins.count
            self._gateway.announce(None, "tools")

    async def _retire(self, upstreams: list[Upstream]) -> None:
        self._retiring.update(upstreams)
        # A call that was routed just before the reload may still be waiting for a guest's list.
        await asyncio.sleep(WAIT_SECONDS + 1)
        await until(lambda: not self._gateway.is_awaiting(upstreams), float("inf"), every=0.1)
        self._gateway.end_streams(upstreams)
        await _close(set(upstreams))
        self._retiring.difference_update(upstreams)


def _pool(settings: Settings) -> Pool:
    return Pool(settings.max_children, settings.child_idle_seconds)


async def _close(upstreams: set[Upstream]) -> None:
    """Guests first, since they end their sessions through the upstreams that they stand for."""
    for guests in (True, False):
        await asyncio.gather(*(upstream.close() for upstream in upstreams if upstream.is_guest is guests))
