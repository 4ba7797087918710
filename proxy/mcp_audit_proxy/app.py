"""Builds the parts and hands them to each other."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any
from urllib.parse import urlsplit

from mcp_audit_proxy import __version__
from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.gateway.orphans import Heartbeat
from mcp_audit_proxy.ledger.log import Log, open_log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.plugin import Plugin
from mcp_audit_proxy.settings import Settings, UpstreamSettings
from mcp_audit_proxy.upstreams import template
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream
from mcp_audit_proxy.upstreams.child import Launcher, minimal_environment
from mcp_audit_proxy.upstreams.duplex import DuplexUpstream
from mcp_audit_proxy.upstreams.instance import Recipe
from mcp_audit_proxy.upstreams.pool import Pool


def load_plugins() -> list[Plugin]:
    return [entry.load()() for entry in entry_points(group="mcp_audit_proxy.plugins")]


def open_store(settings: Settings, *, create: bool = False) -> AbstractAsyncContextManager[Log]:
    return open_log(settings, {plugin.name: plugin.migrations for plugin in load_plugins()}, create=create)


@dataclass(frozen=True)
class Running:
    log: Log
    urls: dict[str, str]
    """What each URL serves."""


@asynccontextmanager
async def serving(settings: Settings, actor: Mapping[str, Any]) -> AsyncIterator[Running]:
    """Run the HTTP proxy. Leaving the block drains it."""
    # aiohttp is a third of the start-up time of commands that do not need it.
    from mcp_audit_proxy.fronts.http import HttpFront

    async with AsyncExitStack() as stack:
        pool = Pool(settings.max_children, settings.child_idle_seconds)
        stack.push_async_callback(pool.close)
        upstreams = [_upstream(name, one, settings, pool) for name, one in settings.upstreams.items()]
        for upstream in upstreams:
            stack.push_async_callback(upstream.close)
        log = await stack.enter_async_context(open_store(settings, create=True))
        await log.ledger.check_head()
        endpoints = _endpoints(upstreams, [BuiltinUpstream(plugin, log) for plugin in load_plugins()])
        gateway = Gateway(log, settings.max_calls)
        writer = members({"writer": gateway.journal.writer_id})
        described = {name: _describe(one) for name, one in settings.upstreams.items()}
        started = members({"upstreams": described, **actor})
        system = log.namespaces.system
        await log.ledger.append(Record(system, "start", writer + members({"version": __version__}), started))
        stack.push_async_callback(_record_stop, log, Record(system, "stop", writer))
        authenticator = Authenticator(log)
        stack.push_async_callback(authenticator.close)
        status: dict[str, Any] = {"pid": os.getpid(), "upstreams": described}
        heartbeat = Heartbeat(log, gateway.journal, lambda: status)
        stack.push_async_callback(heartbeat.close)

        def unready() -> str | None:
            if gateway.draining:
                return "draining"
            return "calls cannot be recorded" if log.ledger.problem else None

        front = HttpFront(settings, authenticator, gateway, endpoints, unready)
        stack.push_async_callback(front.close)
        stack.push_async_callback(gateway.drain, settings.drain_seconds)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        base = f"http://{host}:{await front.start()}"
        status["url"] = f"{base}/mcp"
        await heartbeat.beat()
        yield Running(log, {base + path: endpoint.describe() for path, endpoint in endpoints.items()})


def _upstream(name: str, one: UpstreamSettings, settings: Settings, pool: Pool) -> Upstream:
    if one.url:
        from mcp_audit_proxy.upstreams.http import HttpUpstream

        return HttpUpstream(name, one, settings.max_frame_bytes)
    launcher = Launcher(name, one, minimal_environment(os.environ), settings.max_frame_bytes)
    if template.PLACEHOLDER not in (one.command or "") and not launcher.find_program():
        raise ProxyError(f'the command "{one.command}" was not found', "install it, or give its full path")
    return DuplexUpstream(Recipe(name, launcher, pool, settings.max_frame_bytes), one)


def _endpoints(upstreams: list[Upstream], builtins: list[BuiltinUpstream]) -> dict[str, Endpoint]:
    everything = [*upstreams, *builtins]
    primary = everything[0]
    merged = Endpoint(primary, [builtin for builtin in builtins if builtin is not primary])
    return {"/mcp": merged} | {f"/mcp/{upstream.name}": Endpoint(upstream) for upstream in everything}


def _describe(upstream: UpstreamSettings) -> str:
    """Enough to tell what it is, without the places where credentials go."""
    if upstream.url:
        parts = urlsplit(upstream.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return upstream.command or ""


async def _record_stop(log: Log, record: Record) -> None:
    with suppress(ProxyError):
        await log.ledger.append(record)
