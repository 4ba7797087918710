"""Server-sent events, kept as they were written: ids, retry hints, comments and line endings."""

import re

KEEP_ALIVE = b": keep-alive\n\n"

_BETWEEN_EVENTS = re.compile(rb"(?:[\r\n]|:[^\r\n]*+[\r\n])++")
_BLANK_LINE = re.compile(rb"\n\n|\r\r\n?|\n\r\n?")


class EventTooLarge(Exception):
    pass


class Event:
    """One event, or the comments and blank lines between two."""

    __slots__ = ("data", "id", "name", "raw")

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.id: bytes | None = None
        self.name = b"message"
        data = []
        for _, field, value in self._lines():
            if field == b"data":
                data.append(value)
            elif field == b"id":
                self.id = value
            elif field == b"event":
                self.name = value or b"message"
        self.data = b"\n".join(data)

    def with_data(self, data: bytes) -> bytes:
        """The same event with other data."""
        kept = [line + b"\n" for line, field, _ in self._lines() if line and field != b"data"]
        return b"".join(kept) + _data_lines(data)

    def _lines(self) -> list[tuple[bytes, bytes, bytes]]:
        lines = []
        for line in self.raw.removeprefix(b"\xef\xbb\xbf").splitlines():
            field, _, value = line.partition(b":")
            lines.append((line, field, value.removeprefix(b" ")))
        return lines


def render(data: bytes, name: bytes = b"message") -> bytes:
    return b"event: %b\n%b" % (name, _data_lines(data))


def _data_lines(data: bytes) -> bytes:
    return b"data: %b\n\n" % b"\ndata: ".join(data.splitlines())


class EventParser:
    """Yields each event as soon as its last byte has arrived, however the bytes were split."""

    def __init__(self, max_event_bytes: int) -> None:
        self._limit = max_event_bytes
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> list[Event]:
        """Raises EventTooLarge, after which the stream is of no further use."""
        buffer = self._buffer
        searched = max(0, len(buffer) - 1)
        buffer += chunk
        events = []
        if b"\n" in chunk or b"\r" in chunk:
            start = 0
            while end := _BETWEEN_EVENTS.match(buffer, start) or _BLANK_LINE.search(buffer, max(start, searched)):
                if end.end() - start > self._limit:
                    raise EventTooLarge
                events.append(Event(bytes(buffer[start : end.end()])))
                start = end.end()
            del buffer[:start]
        if len(buffer) > self._limit:
            raise EventTooLarge
        return events
