from typing import Any

import click

from mcp_audit_proxy.cli.common import configure, json_option, print_json, run
from mcp_audit_proxy.cli.display import Table, room_after, shorten
from mcp_audit_proxy.cli.session import all_tools, client_for, local_url, proxy_options


@click.command()
@proxy_options
@json_option
def tools(url: str | None, token: str | None, ca_file: str | None, as_json: bool) -> None:
    """List the tools that a token sees through a running proxy."""
    settings = configure()

    async def work() -> list[Any]:
        async with client_for(url or local_url(settings), token, ca_file) as client:
            return await all_tools(client)

    found = run(work())
    if as_json:
        for tool in found:
            print_json(tool.model_dump(mode="json", by_alias=True, exclude_unset=True))
        return
    room = min(100, room_after(max((len(tool.name) for tool in found), default=0) + 2))
    Table("TOOL", "DESCRIPTION").print(
        [(t.name, shorten(" ".join((t.description or "").split()), room)) for t in found]
    )
