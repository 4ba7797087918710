import os

import click

from mcp_audit_proxy.cli.common import configure, run, stop_requested
from mcp_audit_proxy.cli.on_stdio import StdioCommand
from mcp_audit_proxy.cli.target import ca_file_option
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts.remote_peer import RemotePeer
from mcp_audit_proxy.fronts.stdio import StdioFront
from mcp_audit_proxy.settings import TOKEN_VARIABLE, Settings
from mcp_audit_proxy.upstreams.remote import Remote


@click.command(cls=StdioCommand)
@click.argument("url")
@ca_file_option
def connect(url: str, ca_file: str | None) -> None:
    """Join a client that knows only stdio to the proxy at URL, with the token in MCP_AUDIT_TOKEN."""
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise ProxyError(f"{TOKEN_VARIABLE} is not set", "ask the proxy's operator for a token")
    target = {"url": url, "headers": {"Authorization": f"Bearer {token}"}, "ca_file": ca_file}
    run(_connect(configure(target=("proxy", target))))


async def _connect(settings: Settings) -> None:
    remote = Remote("proxy", settings.upstreams["proxy"], None, candid=True)
    front = StdioFront(RemotePeer(remote, settings.max_frame_bytes), settings.max_frame_bytes)
    try:
        await front.run(stop_requested(), settings.drain_seconds)
        await front.close()
    finally:
        await remote.close()
