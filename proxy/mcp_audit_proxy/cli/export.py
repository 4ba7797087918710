from contextlib import aclosing
from typing import IO, Any

import click

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, run
from mcp_audit_proxy.cli.display import progress_bar
from mcp_audit_proxy.cli.times import since_option, until_option
from mcp_audit_proxy.evidence import export as evidence


@click.command()
@click.option("--namespace", help="Only this namespace's chain, with its proof.")
@since_option
@until_option
@click.option("--payloads", is_flag=True, help="Add the requests and results, unmasked. This is itself recorded.")
@click.option("--output", "-o", type=click.File("wb"), default="-", help="Write to this file instead of stdout.")
def export(payloads: bool, output: IO[bytes], **selection: Any) -> None:
    """Write the log as JSON Lines that can be verified offline."""

    async def work() -> None:
        async with app.open_store(configure()) as log:
            with progress_bar("exporting") as progress:
                pieces = evidence.export(log, evidence.Selection(**selection), actor() if payloads else None, progress)
                async with aclosing(pieces):
                    async for piece in pieces:
                        output.write(piece)
        output.flush()

    run(work())
