"""The command line: the only part that prints or exits. Results go to stdout and logs to stderr."""

import importlib
import keyword
import os
import sys
from itertools import takewhile

import click

from mcp_audit_proxy import __version__
from mcp_audit_proxy.cli.common import fail
from mcp_audit_proxy.errors import ProxyError

# Each is imported only when it runs, so that no command waits for another's libraries.
_COMMANDS = (
    *("demo", "serve", "wrap", "connect", "install", "uninstall", "login", "token", "status", "tools", "call"),
    *("ui", "log", "show", "timeline", "definitions", "approve", "key", "checkpoint", "export", "verify"),
    *(
        "anchor",
        "receipt",
        "match",
        "erase",
        "erasures",
        "certificate",
        "hold",
        "retention",
        "event",
        "events",
        "report",
    ),
    *("backup", "restore", "recover", "move", "import", "probe", "completion"),
)
_WITHOUT_CONFIG = ("demo", "uninstall", "completion")


def _equip(command: click.Command) -> None:
    """Every command takes the settings that `serve` does, and a file that it writes is for its owner alone."""

    def remember(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
        if path:
            ctx.meta["config"] = path

    def keep_private(_: click.Context, __: click.Parameter, output: object) -> object:
        os.umask(0o077)
        return output

    for param in command.params:
        if param.name == "output":
            param.callback = keep_private
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            _equip(inner)
    elif not any(param.name == "config" for param in command.params):
        text = "Settings, as TOML or as an MCP client's JSON."
        command.params.append(
            click.Option(["--config"], metavar="FILE", help=text, callback=remember, expose_value=False)
        )


def _plugin_commands() -> dict[str, click.Command]:
    from mcp_audit_proxy.app import load_plugins
    from mcp_audit_proxy.cli.plugin_console import PluginConsole

    return {plugin.name: plugin.commands(PluginConsole(plugin)) for plugin in load_plugins()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS, *_plugin_commands()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None
        if cmd_name in _COMMANDS:
            name = cmd_name + "_" * keyword.iskeyword(cmd_name)
            command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        else:
            command = _plugin_commands().get(cmd_name)
        if command and cmd_name not in _WITHOUT_CONFIG:
            _equip(command)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="mcp-audit-proxy")
def cli() -> None:
    """A proxy for MCP servers that signs a record of every call before it runs.

    Data is kept in MCP_AUDIT_HOME. Try `mcp-audit-proxy demo` first.
    """


def main() -> None:
    try:
        own = " ".join(takewhile(lambda word: word != "--", sys.argv[1:]))
        if own.encode(errors="replace").decode() != own:
            raise ProxyError("an argument is not UTF-8 text")
        cli(prog_name="mcp-audit-proxy")
    except ProxyError as error:
        fail(error, 1)
    except OSError as error:
        # The buffered output may be what cannot be written; flushing it at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        fail(ProxyError(str(error)), 1)
