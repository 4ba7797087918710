import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from mcp_audit_proxy.cli.client_files import change, client_options, find_clients, read
from mcp_audit_proxy.cli.common import configure, own_command, printable
from mcp_audit_proxy.config import wrapping
from mcp_audit_proxy.config.client_file import is_disabled
from mcp_audit_proxy.config.jsonc import Document
from mcp_audit_proxy.errors import ProxyError


@click.command()
@client_options
def install(which: str | None, dry_run: bool) -> None:
    """Audit the servers of claude-desktop, claude-code, cursor, vscode or FILE. Default: all four."""
    settings = configure()
    if settings.database_url or settings.keys_dir:
        hint = "unset them, or give the client `wrap --config FILE` or `connect URL` yourself"
        raise ProxyError("a client passes on no variables, so database_url and keys_dir would not reach `wrap`", hint)
    options, fine = ["--home", str(settings.home)], True
    for name, client in find_clients(which).items():
        installer = _Installer(options, has_memory=any("--memory" in ours for _, ours in _survey(client.files) if ours))
        for path in client.files:
            fine &= change(path, installer.wrap_all, dry_run=dry_run)
        for path in map(Path, client.project_files):
            if left := [server for server, ours in _survey([path]) if not ours]:
                hint = f"it may be shared; run `mcp-audit-proxy install {path}` to put this machine's paths in it"
                click.echo(printable(f"NOT AUDITED: {', '.join(left)} in {path}: {hint}"))
        if client.beyond_reach:
            click.echo(f"{name}: {client.beyond_reach} are in no file, and cannot be audited")
    sys.exit(0 if fine else 1)


def _survey(paths: Sequence[Path]) -> list[tuple[str, list[str] | None]]:
    """Each server's name, and our arguments in front of it."""
    found = []
    for path in paths:
        with suppress(ProxyError, OSError, ValueError):
            document = read(path)
            found += [(place[-1], wrapping.our_arguments(document.get(place))) for place in wrapping.servers(document)]
    return found


class _Installer:
    def __init__(self, options: list[str], *, has_memory: bool) -> None:
        self._options = options
        self._has_memory = has_memory

    def wrap_all(self, document: Document) -> list[str]:
        places = wrapping.servers(document)
        # Memory goes on a server that the client always starts, and for choice on one that needs no network.
        hosts = [place for place in places if place[0] != "projects" and self._can_wrap(document.get(place))]
        hosts = sorted((p for p in hosts if not is_disabled(document.get(p))), key=lambda p: "url" in document.get(p))
        host = hosts[0] if hosts and not self._has_memory else None
        self._has_memory |= host is not None
        return [f"{place[-1]}: {self._wrap(document, place, memory=place == host)}" for place in places]

    def _can_wrap(self, entry: object) -> bool:
        return not wrapping.our_arguments(entry) and not wrapping.obstacle(entry)

    def _wrap(self, document: Document, place: wrapping.Place, *, memory: bool) -> str:
        entry, launcher = document.get(place), own_command()
        if ours := wrapping.our_arguments(entry):
            program = Path(entry["command"])
            if program.is_absolute() and not program.exists() and entry["args"][0] == ours[0] and len(launcher) == 1:
                document.replace([*place, "command"], launcher[0])
                return "audited; the path of mcp-audit-proxy was mended"
            return "already audited"
        if obstacle := wrapping.obstacle(entry):
            return f"NOT AUDITED: {obstacle}"
        wrapping.wrap(document, place, launcher, [*self._options, *["--memory"] * memory])
        done = "audited, with the memory tools" if memory else "audited"
        if "url" in entry and not entry.get("headers"):
            return f"{done}; if it asks you to sign in, run `mcp-audit-proxy login {entry['url'].partition('?')[0]}`"
        return done
