import click

from mcp_audit_proxy.cli.common import configure, json_option, print_json, run
from mcp_audit_proxy.ledger.checkpoint import VerifierKey
from mcp_audit_proxy.ledger.log import open_folder


@click.group()
def key() -> None:
    """The key that signs the log."""


@key.command()
@json_option
def show(as_json: bool) -> None:
    """Print the public key, which is all that an auditor needs."""

    async def work() -> VerifierKey:
        async with open_folder(configure().home, create=True) as folder:
            return folder.keys.signing.verifier

    found = run(work())
    if as_json:
        print_json({"origin": found.origin, "key": str(found)})
    else:
        click.echo(str(found))
