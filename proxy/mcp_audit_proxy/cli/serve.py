import gc
from typing import Any

import click
import structlog

from mcp_audit_proxy import app
from mcp_audit_proxy.access.tokens import list_tokens
from mcp_audit_proxy.cli.common import actor, configure, run, stop_requested
from mcp_audit_proxy.cli.target import target_options, target_settings
from mcp_audit_proxy.settings import Settings

log = structlog.get_logger()


@click.command()
@click.option("--host", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--port", type=int, help="Default: 8000. With 0, any free port.")
@click.option("--allowed-host", "allowed_hosts", multiple=True, metavar="NAME", help="Accept this Host header.")
@click.option("--allowed-origin", "allowed_origins", multiple=True, metavar="URL", help="Accept this Origin header.")
@click.option(
    "--isolation", type=click.Choice(["namespace", "session"]), help="Who shares a child. Default: namespace."
)
@target_options
def serve(target: tuple[str, ...], isolation: str | None, **flags: Any) -> None:
    """Serve an MCP server and memory at /mcp, recording every call.

    \b
    mcp-audit-proxy serve -- npx -y @modelcontextprotocol/server-filesystem DIR
    mcp-audit-proxy serve https://example.com/mcp
    """
    about_target = {name: flags.pop(name) for name in ("env", "cwd", "header", "timeout")}
    if target:
        main = target_settings(target, **about_target) | {"isolation": isolation or "namespace"}
        flags["upstreams"] = {"main": main}
    elif isolation or any(about_target.values()):
        raise click.UsageError("those options need a URL or a command")
    run(_serve(configure(**flags)))


async def _serve(settings: Settings) -> None:
    stop = stop_requested()
    async with app.serving(settings, actor()) as running:
        for url, upstreams in running.urls.items():
            click.echo(f"{url}  {upstreams}")
        if not any(token.state == "active" for token in await list_tokens(running.log)):
            log.warning("no client can connect yet; run `mcp-audit-proxy token create NAMESPACE`")
        log.info("ready", home=str(settings.home), origin=running.log.keys.signing.verifier.origin)
        # What start-up made lives for ever, and need not be searched for garbage again.
        gc.freeze()
        gc.set_threshold(20_000)
        await stop.wait()
        log.info("draining")
    log.info("stopped")
