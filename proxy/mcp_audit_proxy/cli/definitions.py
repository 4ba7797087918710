from collections.abc import Sequence

import click

from mcp_audit_proxy.cli.common import configure, json_option, print_json, printable, run
from mcp_audit_proxy.cli.display import print_difference
from mcp_audit_proxy.cli.reading import reading
from mcp_audit_proxy.evidence.tool_changes import ToolChange, tool_changes


@click.command()
@click.option("--upstream")
@click.option("--namespace")
@click.option("--all", "everything", is_flag=True, help="Also show what each upstream began with.")
@json_option
def definitions(upstream: str | None, namespace: str | None, everything: bool, as_json: bool) -> None:
    """Show how upstreams' tools and instructions have changed."""

    async def work() -> list[ToolChange]:
        async with reading(configure()) as log:
            return await tool_changes(log, upstream, namespace)

    changes = [change for change in run(work()) if everything or change.change != "first" or change.withheld]
    if as_json:
        for change in changes:
            print_json(change)
    elif changes:
        print_changes(changes)
    else:
        click.echo("nothing has changed", err=True)


def print_changes(changes: Sequence[ToolChange]) -> None:
    for change in changes:
        heading = f"{change.time[:19]}Z  {change.upstream}  {change.tool}: {change.change}"
        click.secho(printable(heading + (", withheld until approved" if change.withheld else "")), bold=True)
        print_difference(change.before, change.after)
