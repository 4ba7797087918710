"""The upstream named on the command line: a URL, or a command after `--`."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from mcp_audit_proxy.config.client_file import TRANSPORTS
from mcp_audit_proxy.config.shapes import fold
from mcp_audit_proxy.config.wrapping import header_variable
from mcp_audit_proxy.errors import ProxyError

F = TypeVar("F", bound=Callable[..., Any])

ca_file_option = click.option("--ca-file", metavar="FILE", help="Trust this certificate authority for the URL.")
_OPTIONS = (
    click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Give the command this variable."),
    click.option("--cwd", metavar="DIR", help="Run the command here. May hold ${namespace}."),
    click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="Send this header to the URL."),
    click.option("--header-env", multiple=True, metavar="NAME", help="Send this header, set by MCP_HEADER_NAME."),
    click.option("--transport", metavar="http|sse", help="What the URL speaks. Default: found out."),
    ca_file_option,
    click.option("--timeout", type=float, metavar="SECONDS", help="Give up on a call after this long. Default: never."),
    click.argument("target", nargs=-1, metavar="[URL | -- COMMAND ARG...]"),
)
_NAMES = ("env", "cwd", "header", "header_env", "transport", "ca_file", "timeout", "isolation", "forward_token")


def target_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_target(flags: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the target and its options from `flags`, and return them as an upstream's settings."""
    words, given = flags.pop("target"), {name: flags.pop(name, None) for name in _NAMES}
    if not words:
        if any(given.values()):
            raise click.UsageError("those options need a URL or a command")
        return None
    headers = {
        **dict(map(_header, given["header"])),
        **{h: _variable(header_variable(h))[1] for h in given["header_env"]},
    }
    settings = {
        "env": dict(map(_variable, given["env"])),
        "headers": headers,
        "transport": given["transport"] and TRANSPORTS.get(fold(given["transport"]), given["transport"]),
        "timeout_seconds": given["timeout"],
        **{name: given[name] for name in ("cwd", "ca_file", "isolation", "forward_token")},
    }
    return settings | {"url" if is_url(words[0]) else "command": words[0], "args": words[1:]}


def is_url(word: str) -> bool:
    return bool(re.match(r"(?i)https?://", word))


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise click.BadParameter("write it as 'Name: value'", param_hint="--header")
    return name.strip(), value.strip()


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise ProxyError(f"the variable {name} is not set")
    return name, value if equals else os.environ[name]
