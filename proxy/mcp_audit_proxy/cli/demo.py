import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import apsw
import click

from mcp_audit_proxy import app
from mcp_audit_proxy.access.identity import DEFAULT_SCOPES
from mcp_audit_proxy.access.tokens import create_token
from mcp_audit_proxy.cli.common import actor, configure, own_command, run
from mcp_audit_proxy.cli.display import shorten
from mcp_audit_proxy.cli.log import call_table, print_calls
from mcp_audit_proxy.cli.session import all_tools, client_for
from mcp_audit_proxy.cli.ui import serve_console
from mcp_audit_proxy.cli.verdicts import print_tampering, print_verdict
from mcp_audit_proxy.cli.verify import verify_store
from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.evidence.calls import CallFilter, indexed_size, newest_calls
from mcp_audit_proxy.settings import Settings

_CALLS = {
    "alice": [
        ("look_up_order", {"order": "A-1001"}),
        ("refund_order", {"order": "A-1001"}),
        ("store_memory", {"text": "Order A-1001 was refunded because it arrived broken."}),
        ("search_memories", {"query": "refunds"}),
    ],
    "bob": [("look_up_order", {"order": "Z-9"}), ("search_memories", {"query": "refunds"})],
}
_HIDE_THE_REFUND = """
    UPDATE records SET leaf = CAST(replace(CAST(leaf AS TEXT), 'refund_order', 'look_up_order') AS BLOB)
    WHERE instr(CAST(leaf AS TEXT), 'refund_order')
"""


@click.command()
@click.option("--ui", is_flag=True, help="Then leave the web console running on its data.")
@click.option("--server", is_flag=True, help="Be the sample server, on stdio.")
def demo(ui: bool, server: bool) -> None:
    """Audit a sample server in a temporary folder, then catch an edit to the log."""
    if server:
        from mcp_audit_proxy.cli import demo_server

        demo_server.server.run()
        return
    with tempfile.TemporaryDirectory(prefix="mcp-audit-demo-") as folder:
        command, *arguments = own_command()
        target = {"command": command, "args": [*arguments, "demo", "--server"]}
        upstreams = configure(("main", target), log_level="error").upstreams
        run(_demo(settings := Settings(home=Path(folder, "home"), port=0, upstreams=upstreams)))
        if ui:
            _step("7. mcp-audit-proxy ui")
            run(serve_console(settings, 0))
        else:
            _step("Next: add --ui to see this in the console, or run mcp-audit-proxy serve -- COMMAND")


async def _demo(settings: Settings) -> None:
    _step("1. Start the proxy in front of a server written with the official SDK")
    async with app.serving(settings, actor()) as running:
        url = next(iter(running.urls()))
        click.echo(f"listening at {url}")
        for number, (namespace, calls) in enumerate(_CALLS.items(), 2):
            _step(f"{number}. Call it with the official client and a token of {namespace}")
            _, secret = await create_token(running.log, namespace, f"{namespace}-agent", DEFAULT_SCOPES, None, actor())
            async with client_for(url, secret) as client:
                click.echo(f"tools: {', '.join(tool.name for tool in await all_tools(client))}")
                for tool, arguments in calls:
                    result = await client.call_tool(tool, arguments)
                    text = "".join(block.text for block in result.content if block.type == "text")
                    click.echo(f"{tool}({next(iter(arguments.values()))!r})\n    {shorten(text, 150)}")

    _step("4. mcp-audit-proxy log")
    async with app.open_store(settings) as log:
        await print_calls(newest_calls(log, CallFilter(), 0, await indexed_size(log)), call_table())

    _step("5. mcp-audit-proxy verify")
    print_verdict(await verify_store(settings, lambda done, total: None))

    _step("6. Edit a copy of the database to hide the refund, and verify the copy")
    copy = shutil.copytree(settings.home, settings.home.with_name("copy"))
    with closing(apsw.Connection(str(copy / "audit.db"))) as database:
        database.execute(_HIDE_THE_REFUND)
    try:
        await verify_store(Settings(home=copy), lambda done, total: None)
    except Tampered as error:
        print_tampering(error)
    else:
        raise ProxyError("the edit was not caught")


def _step(title: str) -> None:
    click.secho(f"\n{title}", bold=True)
