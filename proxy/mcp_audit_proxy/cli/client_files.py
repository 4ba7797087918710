"""What `install` and `uninstall` share: finding a client's files, and changing them safely."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from mcp_audit_proxy.cli.common import printable, tell_error
from mcp_audit_proxy.cli.display import print_difference
from mcp_audit_proxy.config.client_file import no_sections, sections
from mcp_audit_proxy.config.clients import Client, clients
from mcp_audit_proxy.config.jsonc import Document
from mcp_audit_proxy.config.load import about
from mcp_audit_proxy.config.shapes import did_you_mean, fold
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence.masking import mask
from mcp_audit_proxy.files import replace_file

F = TypeVar("F", bound=Callable[..., Any])


def client_options(command: F) -> F:
    which = click.argument("which", required=False, metavar="[CLIENT | FILE]")
    return which(click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")(command))


def find_clients(which: str | None) -> dict[str, Client]:
    """Those that have a file of servers, with only the files that exist."""
    known = clients()
    if which and not (named := [name for name in known if fold(name) == fold(which.replace(" ", ""))]):
        if not Path(which).is_file():
            hint = did_you_mean(which, known) or f"the clients are {', '.join(known)}"
            raise ProxyError(f'"{which}" is neither a client nor a file', hint)
        with about(Path(which)):
            if not sections(document := read(Path(which)), projects=True):
                raise no_sections(document.value)
        return {which: Client([Path(which)], (), "")}
    chosen = {name: known[name] for name in (named if which else known)}
    found = {name: one._replace(files=list(filter(Path.is_file, one.files))) for name, one in chosen.items()}
    found = {name: one for name, one in found.items() if one.files or any(Path(f).is_file() for f in one.project_files)}
    if not found:
        looked = ", ".join(str(one.files[0]) for one in chosen.values())
        raise ProxyError(f"no client's settings were found at {looked}", "give the file's path instead")
    return found


def read(path: Path) -> Document:
    # As bytes, so that its line endings and byte-order mark are written back as they were.
    return Document(path.read_bytes().decode())


def change(path: Path, edit: Callable[[Document], list[str]], *, dry_run: bool) -> bool:
    """Apply `edit`, which returns a line for each server. Return False if the file could not be changed."""
    try:
        with about(path):
            document = read(path)
            before = document.text
            if report := edit(document):
                click.secho(str(path), bold=True)
                click.echo("\n".join(f"  {printable(line)}" for line in report))
            if document.text != before:
                (_show_difference if dry_run else _save)(path, before, document.text)
    except ProxyError as error:
        tell_error(error)
        return False
    return True


def _show_difference(_: Path, before: str, after: str) -> None:
    print_difference(mask(before), mask(after))


def _save(path: Path, before: str, after: str) -> None:
    # A link into someone's dotfiles stays a link.
    real, stamp = path.resolve(), time.strftime("%Y%m%d-%H%M%S")
    names = (path.with_name(f"{path.name}.{stamp}{'-' + str(n) if n else ''}.bak") for n in range(1000))
    backup = next(name for name in names if not name.exists())
    replace_file(backup, before.encode())
    if real.read_bytes() != before.encode():
        raise ProxyError("it changed while it was being edited", "close the client and try again")
    replace_file(real, after.encode(), real.stat().st_mode & 0o777)
    click.echo(f"  backup: {backup}; restart the client to see the change")
