import click

from mcp_audit_proxy import app, operating
from mcp_audit_proxy.cli.common import actor, configure, run, stop_requested
from mcp_audit_proxy.cli.reading import reading
from mcp_audit_proxy.settings import Settings


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free port.")
def ui(port: int) -> None:
    """Serve the web console on this machine, with no proxy running, and print a link that signs you in."""
    run(serve_console(configure(), port))


async def serve_console(settings: Settings, port: int) -> None:
    stop = stop_requested()
    async with reading(settings) as log, operating.showing(log, settings, actor(), port, app.load_plugins()) as link:
        click.echo(link)
        click.echo("The link signs you in as an admin for as long as this runs. Ctrl-C stops it.", err=True)
        await stop.wait()
