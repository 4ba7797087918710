"""Builds what operators look at: health, metrics and the console."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.identity import Identity, Standing
from mcp_audit_proxy.access.tokens import new_secret
from mcp_audit_proxy.evidence.duties import Duties
from mcp_audit_proxy.fronts.connection import Handler
from mcp_audit_proxy.fronts.guard import Guard
from mcp_audit_proxy.fronts.listener import Listener
from mcp_audit_proxy.fronts.operation import CONSOLE_PATH, Operation, serve_console
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.plugin import Keeper, Plugin, Service
from mcp_audit_proxy.roster import Roster
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.store import activity
from mcp_audit_proxy.tasks import Tasks
from mcp_audit_proxy.upstreams.remote import is_listening


def beside(
    log: Log,
    gateway: Gateway,
    roster: Roster,
    duties: Duties,
    keepers: Callable[[], Mapping[str, Keeper]],
    services: Mapping[str, Service],
    settings: Settings,
    authenticator: Authenticator,
) -> Operation:
    """Those of a running proxy. Each is loaded when it is first asked for."""

    async def unready() -> str | None:
        if gateway.capacity.draining:
            return "draining"
        if settings.ready_needs_primary and not await is_listening(roster.endpoints[""].primary.settings.url):
            return "the primary is not listening"
        return "calls cannot be recorded" if log.ledger.problem else None

    def metrics() -> Callable[[], Awaitable[bytes]]:
        from mcp_audit_proxy.telemetry.metrics import Metrics

        return Metrics(log, gateway, duties, roster.are_up).text

    async def identify(secret: str) -> Identity | None:
        if not (identity := await authenticator.identify(secret)):
            gateway.tally.count("bad_token")
        return identity

    def console() -> Handler:
        return _console(log, keepers(), services, duties, identify, lambda: bool(gateway.journal.open_calls))

    return Operation(settings, authenticator, gateway.tally, unready, metrics, console)


def _console(
    log: Log,
    keepers: Mapping[str, Keeper],
    services: Mapping[str, Service],
    duties: Duties,
    identify: Callable[[str], Awaitable[Identity | None]],
    is_relaying: Callable[[], bool],
) -> Handler:
    from mcp_audit_proxy.console.site import Console
    from mcp_audit_proxy.console.visit import Parts

    return Console(Parts(log, keepers, services, duties.anchor_names, is_relaying), identify).handle


def keep_counting(stack: AsyncExitStack, log: Log) -> None:
    """So that the console's overview has little to catch up on."""

    async def count() -> None:
        if not log.ledger.problem:
            await activity.catch_up(log.database)

    chores = Tasks()
    chores.every(1, count)
    stack.push_async_callback(chores.cancel)


@asynccontextmanager
async def showing(
    log: Log, settings: Settings, actor: Mapping[str, Any], port: int, plugins: Sequence[Plugin]
) -> AsyncIterator[str]:
    """Serve the console alone, on loopback. Yield a link with which the operator signs in."""
    from mcp_audit_proxy.console.viewer import with_key

    async with AsyncExitStack() as stack:
        services = {plugin.name: plugin.open(settings) for plugin in plugins}
        authenticator, local = Authenticator(log, None, settings.tokens), Settings()
        closing: list[Service | Authenticator] = [authenticator, *services.values()]
        for part in closing:
            stack.push_async_callback(part.close)
        key = new_secret()
        operator = Identity(log.namespaces.system, actor["actor"], None, frozenset(["admin"]), Standing())
        keepers = {plugin.name: plugin.keeper() for plugin in plugins}
        identify = with_key(key, operator, authenticator.identify)
        console = _console(log, keepers, services, Duties(log, settings), identify, lambda: False)
        listener = Listener(local, port, partial(serve_console, console, Guard(local)))
        stack.push_async_callback(listener.close)
        await listener.start()
        keep_counting(stack, log)
        # A browser sends no server what follows the #.
        yield f"{listener.base_url}{CONSOLE_PATH}/#key={key}"
