import math
from typing import Any

import click
import msgspec

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, run, settle_in, stop_requested, user_name
from mcp_audit_proxy.cli.on_stdio import StdioCommand
from mcp_audit_proxy.cli.target import take_target, target_options
from mcp_audit_proxy.settings import Settings


@click.command(cls=StdioCommand)
@click.option("--name", default="main", help="The server's name in the log.")
@click.option("--namespace", default="local", help="Default: local.")
@click.option("--memory", is_flag=True, help="Add the memory tools.")
@click.option("--home", metavar="DIR", help="The data folder, for a client that passes on no variables.")
@target_options
def wrap(name: str, namespace: str, memory: bool, **flags: Any) -> None:
    """Stand in for a server on stdio, recording every call. It needs no daemon and no token.

    \b
    mcp-audit-proxy wrap --name files -- npx -y @modelcontextprotocol/server-filesystem DIR
    """
    target = take_target(flags)
    # The one client has its server to itself, for as long as it runs, just as it would without us.
    settings = configure(
        target=(name, target | {"isolation": "session"}) if target else None, upstreams=not target, **flags
    )
    if not settings.upstreams and not memory:
        raise click.UsageError("give a URL, or a command after --")
    run(_wrap(msgspec.structs.replace(settings, child_idle_seconds=math.inf), namespace, memory=memory))


async def _wrap(settings: Settings, namespace: str, *, memory: bool) -> None:
    stop = stop_requested()
    async with app.wrapping(settings, actor(), namespace, user_name(), memory=memory) as front:
        settle_in()
        await front.run(stop, settings.drain_seconds)
