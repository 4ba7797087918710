"""Tables and progress bars."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import click

from mcp_audit_proxy.cli.common import print_json, printable
from mcp_audit_proxy.evidence.tool_changes import difference

T = TypeVar("T")

_STEPS = 1000
_COLOURS = {
    **dict.fromkeys(("ok", "active", "up"), "green"),
    **dict.fromkeys(("tool_error", "error", "denied", "revoked", "down", "overdue"), "red"),
    **dict.fromkeys(("unknown", "cancelled", "pending", "expired"), "yellow"),
}


class Table:
    """Columns are as wide as the first rows need, so that later ones can be printed as they come."""

    def __init__(self, *headings: str, coloured: str = "") -> None:
        self._headings = headings
        self._coloured = coloured
        self._widths: list[int] = []

    def print(self, rows: Sequence[Sequence[object]]) -> None:
        cells = [["-" if value is None else printable(str(value)) for value in row] for row in rows]
        lines = []
        if cells and not self._widths:
            self._widths = [max(map(_width, column)) for column in zip(self._headings, *cells, strict=True)]
            lines.append(click.style(self._line(self._headings), bold=True))
        if cells:
            click.echo("\n".join([*lines, *map(self._line, cells)]))

    def _line(self, cells: Sequence[str]) -> str:
        parts = []
        for heading, width, text in zip(self._headings, self._widths, cells, strict=True):
            colour = _COLOURS.get(text) if heading == self._coloured else None
            parts.append((click.style(text, fg=colour) if colour else text) + " " * (width - _width(text)))
        return "  ".join(parts).rstrip()


def print_listing(
    items: Sequence[T], headings: Sequence[str], row: Callable[[T], Sequence[object]], empty: str, *, as_json: bool
) -> None:
    if as_json:
        for item in items:
            print_json(item)
    elif items:
        Table(*headings, coloured="STATE").print([row(item) for item in items])
    else:
        click.echo(empty, err=True)


def short_time(iso: str) -> str:
    return iso[:19].replace("T", " ")


def span(seconds: int) -> str:
    return str(timedelta(seconds=seconds))


def print_fields(fields: Sequence[tuple[str, object]]) -> None:
    width = max(len(name) for name, _ in fields)
    for name, value in fields:
        if value is not None:
            click.echo(f"{click.style(name.ljust(width), bold=True)}  {printable(str(value))}")


def shorten(text: str | None, length: int) -> str | None:
    return text if text is None or len(text) <= length else text[: length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def room_after(used: int) -> int:
    """How many columns are left on a line; all that are wanted if it is not going to a terminal."""
    return max(20, shutil.get_terminal_size().columns - used) if sys.stdout.isatty() else 1 << 20


def print_difference(before: str, after: str) -> None:
    for line in difference(before, after):
        click.secho(printable(line.expandtabs()), fg={"+": "green", "-": "red"}.get(line[:1]))


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shown on stderr, and only if that is a terminal."""
    with click.progressbar(length=_STEPS, label=description, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:

        def show(done: int, total: int) -> None:
            if (steps := done * _STEPS // max(total, done, 1) - bar.pos) > 0:
                bar.update(steps)

        yield show
        show(1, 1)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth

    return int(wcswidth(text))
