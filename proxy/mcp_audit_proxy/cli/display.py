"""Tables and progress bars."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click
from rich.cells import cell_len

from mcp_audit_proxy.cli.common import printable

_COLOURS = {
    **dict.fromkeys(("ok", "active", "up"), "green"),
    **dict.fromkeys(("tool_error", "error", "denied", "revoked", "down"), "red"),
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
            self._widths = [max(map(cell_len, column)) for column in zip(self._headings, *cells, strict=True)]
            lines.append(click.style(self._line(self._headings), bold=True))
        if cells:
            click.echo("\n".join([*lines, *map(self._line, cells)]))

    def _line(self, cells: Sequence[str]) -> str:
        parts = []
        for heading, width, text in zip(self._headings, self._widths, cells, strict=True):
            colour = _COLOURS.get(text) if heading == self._coloured else None
            parts.append((click.style(text, fg=colour) if colour else text) + " " * (width - cell_len(text)))
        return "  ".join(parts).rstrip()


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


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Shown on stderr, and only if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
