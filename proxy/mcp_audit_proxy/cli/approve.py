import click

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, run
from mcp_audit_proxy.cli.definitions import print_changes
from mcp_audit_proxy.cli.reading import reading
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence.tool_changes import ToolChange, tool_changes
from mcp_audit_proxy.gateway import pins


@click.command()
@click.argument("upstream")
@click.argument("tools", nargs=-1, metavar="[TOOL...]")
@click.option("--yes", is_flag=True, help="Do not ask.")
def approve(upstream: str, tools: tuple[str, ...], yes: bool) -> None:
    """Show the tools of a pinned UPSTREAM that are withheld, and release exactly what was shown."""
    settings = configure()

    async def withheld() -> list[ToolChange]:
        async with reading(settings) as log:
            return [
                one
                for one in await tool_changes(log, upstream, None)
                if one.withheld and one.tool in (tools or [one.tool])
            ]

    changes = run(withheld())
    if not changes or (unknown := set(tools) - {change.tool for change in changes}):
        what = f'no tool of "{upstream}" is' if not changes else f'"{min(unknown)}" is not'
        raise ProxyError(f"{what} waiting for approval", "`mcp-audit-proxy definitions` shows what has changed")
    print_changes(changes)
    if not yes:
        click.confirm("Approve?", abort=True)

    async def release() -> None:
        async with app.open_store(settings) as log:
            await pins.approve(log, upstream, [change.digest for change in changes if change.digest], actor())

    run(release())
    click.echo("approved")
