"""What commands share: settings, the event loop, logging, and how an error is told."""

import asyncio
import gc
import getpass
import logging
import os
import shutil
import signal
import socket
import sys
import sysconfig
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click
import orjson
import structlog

from mcp_audit_proxy.config.load import load_settings
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.settings import CONFIG_VARIABLE, Settings

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
output_option = click.option(
    "--output", "-o", type=click.File("wb"), default="-", help="Write to this file instead of stdout."
)


class _Stderr:
    """A log line that cannot be written, as on a full disk, must not take down what it reports on."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = write


def configure(
    target: tuple[str, Mapping[str, Any]] | None = None, *, upstreams: bool = False, **flags: Any
) -> Settings:
    """Read the settings, and set up logging by them. Only `upstreams` reads those in --config."""
    named = click.get_current_context().meta.get("config") or os.environ.get(CONFIG_VARIABLE)
    settings = load_settings(
        os.environ, flags, Path(named).expanduser() if named else None, target, upstreams=upstreams
    )
    text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    # Tracebacks are plain: the fancier kinds print local variables, and those hold payloads.
    shared: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso"),
        structlog.processors.format_exc_info,
    ]
    renderer = (
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback, repr_native_str=True
        )
        if text
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*shared, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=_Stderr,
    )
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    return settings


def run(work: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(work)
    import uvloop

    return uvloop.run(work)


def stop_requested() -> asyncio.Event:
    """An event that SIGTERM or Ctrl-C sets."""
    event, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        with suppress(NotImplementedError):
            loop.add_signal_handler(number, event.set)
    return event


def settle_in() -> None:
    """What start-up made lives for ever, and need not be searched for garbage again."""
    gc.freeze()


def own_command() -> list[str]:
    """What starts this program again. An absolute path, since desktop clients start servers with a short PATH."""
    if getattr(sys, "frozen", False):
        return [sys.executable]
    script = shutil.which("mcp-audit-proxy", path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-P", "-m", "mcp_audit_proxy"]


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


def actor() -> dict[str, str]:
    """Who is at the command line, for the record of an administrative act."""
    return {"actor": f"{user_name()}@{socket.gethostname()}"}


def print_json(value: object) -> None:
    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE))


def printable(text: str) -> str:
    """Callers choose much of what is shown, and none of it may act on the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def tell_error(error: ProxyError) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {printable(str(error))}", err=True)
    if error.hint:
        click.echo(f"hint: {error.hint}", err=True)


def fail(error: ProxyError, status: int) -> NoReturn:
    tell_error(error)
    sys.exit(status)
