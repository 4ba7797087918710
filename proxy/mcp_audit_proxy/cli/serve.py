import asyncio
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import structlog

from mcp_audit_proxy import app
from mcp_audit_proxy.access.declared import is_withdrawn
from mcp_audit_proxy.access.tokens import Token, list_tokens
from mcp_audit_proxy.cli.common import actor, configure, run, settle_in, stop_requested
from mcp_audit_proxy.cli.target import take_target, target_options
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.tasks import Tasks

log = structlog.get_logger()


@click.command()
@click.option("--host", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--port", type=int, help="Default: 8000. With 0, any free port.")
@click.option("--admin-port", type=int, help="Serve /healthz, /readyz, /metrics and /ui on this port instead.")
@click.option("--mcp-path", metavar="PATH", help="Default: /mcp.")
@click.option("--pass-path", "pass_paths", multiple=True, metavar="PATTERN", help="Pass this path to the primary.")
@click.option("--forward-token", is_flag=True, help="Send the URL its callers' tokens, which it checks too.")
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this certificate chain.")
@click.option("--tls-key", metavar="FILE", help="Its key, if that is not in the same file.")
@click.option("--allowed-host", "allowed_hosts", multiple=True, metavar="NAME", help="Accept this Host header.")
@click.option("--allowed-origin", "allowed_origins", multiple=True, metavar="URL", help="Accept this Origin header.")
@click.option(
    "--isolation", type=click.Choice(["namespace", "session"]), help="Who shares a child. Default: namespace."
)
@target_options
def serve(**flags: Any) -> None:
    """Serve MCP servers and memory at /mcp, recording every call. SIGHUP reads --config again.

    \b
    mcp-audit-proxy serve -- npx -y @modelcontextprotocol/server-filesystem DIR
    mcp-audit-proxy serve https://example.com/mcp
    mcp-audit-proxy serve --config audit.toml
    """
    target = take_target(flags)
    run(_serve(partial(configure, target=("main", target) if target else None, upstreams=True, **flags)))


def _warn_of_tokens(settings: Settings, tokens: list[Token]) -> None:
    active = [token for token in tokens if token.state == "active"]
    withdrawn = [token for token in active if is_withdrawn(token, settings.tokens)]
    for token in withdrawn:
        log.warning("a token is refused, since the settings no longer declare it", name=token.name, token=token.id)
    if len(active) == len(withdrawn) and not (settings.oidc or settings.github):
        log.warning("no client can connect yet; run `mcp-audit-proxy token create NAMESPACE`")


async def _serve(load: Callable[[], Settings]) -> None:
    settings, stop, reloads = load(), stop_requested(), Tasks()
    # Until the proxy is up there is nothing to reload, and the default action would end it.
    _on_hangup(lambda: None)
    async with app.serving(settings, actor()) as server:
        _on_hangup(lambda: reloads.spawn(_reload(server, load)))
        _print_urls(server)
        _warn_of_tokens(settings, await list_tokens(server.log))
        log.info("ready", home=str(settings.home), origin=server.log.keys.verifiers[-1].origin)
        settle_in()
        await stop.wait()
        _on_hangup(lambda: None)
        await reloads.finish()
        log.info("draining")
    log.info("stopped")


async def _reload(server: app.Server, load: Callable[[], Settings]) -> None:
    try:
        await server.reload(load())
    except ProxyError as error:
        log.error("not reloaded; the old settings stand", reason=str(error), hint=error.hint)
        return
    log.info("reloaded")
    _print_urls(server)


def _on_hangup(callback: Callable[[], object]) -> None:
    if hasattr(signal, "SIGHUP"):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, callback)


def _print_urls(server: app.Server) -> None:
    urls = server.urls()
    click.echo("\n".join(f"{url.ljust(max(map(len, urls)))}  {what}" for url, what in urls.items()))
