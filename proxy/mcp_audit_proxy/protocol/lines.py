"""Newline-delimited frames. A line past the limit costs its own call and no memory."""

from typing import NamedTuple

_END_BYTES = 256


class Overlong(NamedTuple):
    """A line past the limit: its two ends, from which `frames.outer_id` can tell whose it was."""

    ends: bytes
    complete: bool


class LineSplitter:
    def __init__(self, max_line_bytes: int) -> None:
        self._limit = max_line_bytes
        self._pieces: list[bytes] = []
        self._size = 0
        self._head: bytes | None = None

    def feed(self, chunk: bytes) -> list[bytes | Overlong]:
        """Return the lines that `chunk` completes. An overlong one is also reported as it crosses the limit."""
        found: list[bytes | Overlong] = []
        start = 0
        # `split` takes many times as long to pass over a long line.
        while (end := chunk.find(b"\n", start)) >= 0:
            line, start = chunk[start:end], end + 1
            if self._pieces:
                line = b"".join([*self._pieces, line])
                self._pieces, self._size = [], 0
            line = line.removesuffix(b"\r")
            if self._head is not None or len(line) > self._limit:
                head, self._head = self._head or line[:_END_BYTES], None
                found.append(Overlong(head + b"\0" + line[-_END_BYTES:], complete=True))
            elif line:
                found.append(line)
        if rest := chunk[start:]:
            self._pieces.append(rest)
            self._size += len(rest)
            if self._head is not None or self._size > self._limit + 1:
                whole = b"".join(self._pieces)
                if self._head is None:
                    self._head = whole[:_END_BYTES]
                    found.append(Overlong(self._head, complete=False))
                self._pieces = [whole[-_END_BYTES:]]
        return found
