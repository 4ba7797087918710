import sys

import click

from mcp_audit_proxy.cli.client_files import change, client_options, find_clients
from mcp_audit_proxy.config import wrapping
from mcp_audit_proxy.config.jsonc import Document


@click.command()
@client_options
def uninstall(which: str | None, dry_run: bool) -> None:
    """Undo `install`, keeping whatever else has changed since. The log stays."""
    paths = [path for client in find_clients(which).values() for path in client.files]
    changed = [change(path, _unwrap_all, dry_run=dry_run) for path in paths]
    sys.exit(0 if all(changed) else 1)


def _unwrap_all(document: Document) -> list[str]:
    lines = []
    for place in wrapping.servers(document):
        if wrapping.unwrap(document, place):
            lines.append(f"{place[-1]}: no longer audited")
        elif wrapping.our_arguments(document.get(place)):
            lines.append(f"{place[-1]}: left as it is, since `install` did not write it")
    return lines or ["nothing here is wrapped"]
