"""The upstream named on the command line: a URL, or a command after `--`."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from mcp_audit_proxy.errors import ProxyError

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Give the command this variable."),
    click.option("--cwd", metavar="DIR", help="Run the command here. May hold ${namespace}."),
    click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="Send this header to the URL."),
    click.option("--timeout", type=float, metavar="SECONDS", help="Give up on a call after this long. Default: never."),
    click.argument("target", nargs=-1, metavar="[URL | -- COMMAND ARG...]"),
)


def target_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def target_settings(
    target: Sequence[str], env: Sequence[str], cwd: str | None, header: Sequence[str], timeout: float | None
) -> dict[str, Any]:
    settings: dict[str, Any] = {"timeout_seconds": timeout, "primary": True}
    if re.match(r"(?i)https?://", target[0]):
        if env or cwd or len(target) > 1:
            raise click.UsageError("a URL takes no arguments, --env or --cwd")
        return settings | {"url": target[0], "headers": dict(map(_header, header))}
    if header:
        raise click.UsageError("--header is for a URL, which begins with http:// or https://")
    return settings | {"command": target[0], "args": target[1:], "env": dict(map(_variable, env)), "cwd": cwd}


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise click.BadParameter("write it as 'Name: value'", param_hint="--header")
    return name.strip(), value.strip()


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise ProxyError(f"--env {name}: that variable is not set", f"export it, or write --env {name}=VALUE")
    return name, value if equals else os.environ[name]
