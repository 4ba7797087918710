"""Builds the parts and hands them to each other."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import structlog

from mcp_audit_proxy import __version__, telemetry
from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.declared import declare_tokens
from mcp_audit_proxy.access.identity import DEFAULT_SCOPES, Identity, Standing
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence.duties import Duties
from mcp_audit_proxy.fronts.gateway_peer import GatewayPeer
from mcp_audit_proxy.fronts.inner import InnerFront
from mcp_audit_proxy.fronts.stdio import StdioFront
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.gateway.orphans import Heartbeat
from mcp_audit_proxy.ledger.log import Log, namespace_named, open_log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.plugin import Keeper, Plugin, Service
from mcp_audit_proxy.roster import Roster, describe
from mcp_audit_proxy.settings import HTTP_SOURCES, Settings
from mcp_audit_proxy.upstreams.agent import AgentUpstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream
from mcp_audit_proxy.upstreams.plugin_context import Facilities, PluginHost

if TYPE_CHECKING:
    from mcp_audit_proxy.fronts.http import HttpFront

logger = structlog.get_logger()

_RELOADED = (
    "upstreams",
    "policy",
    "limits",
    "pass_paths",
    "allowed_hosts",
    "allowed_origins",
    "log_level",
    "log_format",
)


@cache
def load_plugins() -> list[Plugin]:
    return [entry.load()() for entry in entry_points(group="mcp_audit_proxy.plugins")]


def keepers() -> dict[str, Keeper]:
    return {plugin.name: plugin.keeper() for plugin in load_plugins()}


def open_store(settings: Settings, *, create: bool = False) -> AbstractAsyncContextManager[Log]:
    return open_log(settings, {plugin.name: plugin.migrations for plugin in load_plugins()}, create=create)


@dataclass(frozen=True)
class _Core:
    """What every front stands on."""

    log: Log
    gateway: Gateway
    roster: Roster
    duties: Duties
    services: Mapping[str, Service]
    actor: Mapping[str, Any]

    async def record(self, kind: str, settings: Settings) -> None:
        fields = members({"writer": self.gateway.journal.writer_id, "version": __version__})
        described = {name: describe(one) for name, one in settings.upstreams.items()}
        context = members({"upstreams": described, **self.actor})
        await self.log.ledger.append(Record(self.log.namespaces.system, kind, fields, context))

    async def record_stop(self) -> None:
        fields = members({"writer": self.gateway.journal.writer_id})
        with suppress(ProxyError):
            await self.log.ledger.append(Record(self.log.namespaces.system, "stop", fields))


async def _start(
    stack: AsyncExitStack, settings: Settings, actor: Mapping[str, Any], *, local: bool, memory: bool
) -> _Core:
    log = await stack.enter_async_context(open_store(settings, create=True))
    await log.ledger.check_head()
    if log.outside.replay_mark.exists():
        from mcp_audit_proxy.evidence.recovery import replay_notes

        await replay_notes(log, keepers())
    gateway = Gateway(log, settings.max_calls)
    if spans := telemetry.spans_if_wanted("pipe" if local else "tcp"):
        gateway.journal.on_call = spans.begin
        stack.callback(spans.close)
    services = {plugin.name: plugin.open(settings) for plugin in load_plugins() if memory}
    duties = Duties(log, settings)
    if not local:
        from mcp_audit_proxy.evidence.audit_tools import AuditService

        services["audit"] = AuditService(log, keepers(), duties)
    core = _Core(log, gateway, _roster(stack, settings, log, gateway, services, local=local), duties, services, actor)
    async with AsyncExitStack() as unless_started:
        unless_started.push_async_callback(core.roster.close)
        core.roster.apply(settings)
        await core.record("start", settings)
        # Children are stopped before the last record, since their last answers may still need one.
        stack.push_async_callback(core.record_stop)
        stack.push_async_callback(gateway.finish)
        await stack.enter_async_context(unless_started.pop_all())
    duties.start()
    stack.push_async_callback(duties.close)
    return core


def _roster(
    stack: AsyncExitStack,
    settings: Settings,
    log: Log,
    gateway: Gateway,
    services: Mapping[str, Service],
    *,
    local: bool,
) -> Roster:
    facilities, lookups = Facilities(), []
    if settings.model:
        from mcp_audit_proxy.upstreams.model import Model

        facilities.model = Model(log, settings.model)
        stack.push_async_callback(facilities.model.close)
    if any(source.url for source in settings.sources.values()):
        from mcp_audit_proxy.upstreams.lookups import Lookups

        lookups = [BuiltinUpstream(PluginHost(log, HTTP_SOURCES, facilities), Lookups(settings.sources))]
    hosts = {name: PluginHost(log, name, facilities) for name in services}
    builtins = [BuiltinUpstream(hosts[name], service) for name, service in services.items()]
    agent = next((AgentUpstream(hosts[name], one.agent) for name, one in services.items() if one.agent), None)
    roster = Roster(log, gateway, builtins, lookups, agent, local=local)
    inner = InnerFront(gateway, lambda: roster.inner, settings.sources)
    facilities.read_source = inner.read
    stack.push_async_callback(inner.close)
    return roster


class Server:
    def __init__(self, core: _Core, front: "HttpFront", settings: Settings) -> None:
        self.log = core.log
        self._core = core
        self._front = front
        self._settings = settings

    def urls(self) -> dict[str, str]:
        """What each URL serves."""
        front, base = self._front, self._front.listener.base_url
        served = {base + front.mcp_path + name: one.describe() for name, one in self._core.roster.endpoints.items()}
        served.setdefault(f"{base}/sse", "the same as the first, over HTTP+SSE")
        served |= {f"{base}/a2a": "consolidation, over A2A"} if self._core.roster.agent else {}
        served |= {f"{(front.admin or front.listener).base_url}/ui": "the console"} if self._settings.console else {}
        return served | (
            {f"{front.admin.base_url}/readyz": "readiness, beside /healthz and /metrics"} if front.admin else {}
        )

    async def reload(self, settings: Settings) -> None:
        """Raises ProxyError, and then the old settings stand."""
        apply_to_front = self._front.prepare_reload(settings)
        self._core.roster.apply(settings)
        apply_to_front()
        for name in Settings.__struct_fields__:
            if name not in _RELOADED and getattr(settings, name) != getattr(self._settings, name):
                logger.warning("this setting changes only on a restart", setting=name)
        self._core.roster.on_health()
        await self._core.record("reload", settings)


@asynccontextmanager
async def serving(settings: Settings, actor: Mapping[str, Any]) -> AsyncIterator[Server]:
    """Run the HTTP proxy. Leaving the block drains it."""
    from mcp_audit_proxy import operating
    from mcp_audit_proxy.fronts.http import HttpFront

    async with AsyncExitStack() as stack:
        core = await _start(stack, settings, actor, local=False, memory=True)
        log, gateway, roster = core.log, core.gateway, core.roster
        await declare_tokens(log, settings.tokens)
        federation = None
        if settings.oidc or settings.github:
            from mcp_audit_proxy.access.federation import Federation

            federation = Federation(log, settings)
        authenticator = Authenticator(log, federation, settings.tokens)
        stack.push_async_callback(authenticator.close)

        if settings.console:
            operating.keep_counting(stack, log)
        operation = operating.beside(log, gateway, roster, core.duties, keepers, core.services, settings, authenticator)
        front = HttpFront(settings, authenticator, gateway, roster.endpoints, lambda: roster.agent, operation)
        heartbeat = _heartbeat(
            stack, core, lambda: {"url": f"{front.listener.base_url}{front.mcp_path}", "upstreams": roster.status()}
        )
        stack.push_async_callback(front.close)
        stack.push_async_callback(gateway.drain, settings.drain_seconds)
        await front.start()
        await heartbeat.beat()
        yield Server(core, front, settings)


@asynccontextmanager
async def wrapping(
    settings: Settings, actor: Mapping[str, Any], namespace: str, principal: str, *, memory: bool
) -> AsyncIterator[StdioFront]:
    """Run the proxy on this process's own stdin and stdout. Whoever started it is its one caller."""
    async with AsyncExitStack() as stack:
        # Where no upstream is the primary, a built-in has to hold the session.
        hosted = any(one.primary for one in settings.upstreams.values())
        core = await _start(stack, settings, actor, local=True, memory=memory or not hosted)
        log, gateway = core.log, core.gateway
        owner = await namespace_named(log, namespace, actor)
        identity = Identity(owner, principal, None, frozenset(DEFAULT_SCOPES if memory else ["call"]), Standing())
        _heartbeat(stack, core, dict)
        peer = GatewayPeer(gateway, lambda: core.roster.endpoints[""], identity, gateway.journal.writer_id, None)
        front = StdioFront(peer, settings.max_frame_bytes)
        stack.push_async_callback(front.close)
        # The front has waited for what it could. A client that is stopping us will not wait much longer.
        stack.push_async_callback(gateway.drain, 0.5)
        yield front


def _heartbeat(stack: AsyncExitStack, core: _Core, status: Callable[[], Mapping[str, Any]]) -> Heartbeat:
    def said() -> Mapping[str, Any]:
        return {**status(), "troubles": troubles} if (troubles := core.duties.troubles) else status()

    heartbeat = Heartbeat(core.log, core.gateway.journal, said)
    core.roster.on_health = heartbeat.beat_soon
    stack.push_async_callback(heartbeat.close)
    return heartbeat
