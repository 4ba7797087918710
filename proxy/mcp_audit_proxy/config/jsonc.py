"""JSON with comments and trailing commas, edited in place so that all else stays as its owner wrote it.

Those two are blanked out with spaces, which keeps every position, and the standard parser reads the rest.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from mcp_audit_proxy.errors import ProxyError

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?\*/|^\ufeff", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_SEPARATOR = re.compile(r"\s*[,:]?\s*")
_read_at = json.JSONDecoder().raw_decode

Place = Sequence[str | int]


class _Span(NamedTuple):
    start: int
    """Of the key, or of the value if it is in an array."""
    value: int
    end: int


def _blank(found: re.Match[str]) -> str:
    return found[1] or re.sub(r"[^\r\n]", " ", found[0])


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Document:
    def __init__(self, text: str) -> None:
        self._load(text)

    def _load(self, text: str) -> None:
        self.text = text
        self._pairs: dict[int, tuple[object, list[tuple[str, Any]]]] = {}
        self._plain = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
        try:
            self.value = json.loads((self._plain.strip() and self._plain) or "{}", object_pairs_hook=self._table)
        except json.JSONDecodeError as error:
            hint = "write each backslash in a path twice" if "escape" in error.msg else None
            raise ProxyError(f"line {error.lineno}, column {error.colno}: {error.msg}", hint) from None

    def _table(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            self._pairs[id(table)] = table, pairs
        return table

    def require_unique(self, place: Sequence[str]) -> None:
        """Refuse a repeated key on the way to `place`, or within it. Elsewhere it is none of our business."""

        def check(value: object, steps: Sequence[str]) -> None:
            if isinstance(value, dict):
                counts = Counter(key for key, _ in self._pairs.get(id(value), (None, ()))[1])
                for key in steps[:1] or value:
                    if counts[key] > 1:
                        raise ProxyError(f'the key "{key}" is given twice')
                    check(value[key], steps[1:])

        check(self.value, place)

    def get(self, place: Place) -> Any:
        value = self.value
        for step in place:
            value = value[step]
        return value

    def replace(self, place: Place, value: object) -> None:
        span = self._find(place)
        self._put(span.value, span.end, _text(value))

    def rename(self, place: Place, key: str) -> None:
        start = self._find(place).start
        self._put(start, _read_at(self._plain, start)[1], _text(key))

    def add_after(self, place: Place, key: str, value: object) -> None:
        """Add a member on the same line as the one at `place`."""
        end = self._find(place).end
        self._put(end, end, f", {_text(key)}: {_text(value)}")

    def remove_added(self, place: Place) -> bool:
        """Undo `add_after`. Return False, and do nothing, if the member does not look added."""
        span = self._find(place)
        if added := self.text[span.start - 2 : span.start] == ", ":
            self._put(span.start - 2, span.end, "")
        return added

    def remove(self, place: Place) -> None:
        """Remove a member that is not the only one."""
        span = self._find(place)
        before = self._plain[: span.start].rstrip()
        if before.endswith(","):
            self._put(len(before) - 1, span.end, self.text[len(before) : span.start].rstrip(" \t"))
        else:
            self._put(span.start, self._plain.index(",", span.end) + 1, "")

    def prepend(self, place: Place, items: Sequence[str]) -> None:
        start = self._find(place).value + 1
        self._put(start, start, _text(items)[1:-1] + (", " if self.get(place) else ""))

    def drop_first(self, place: Place, count: int) -> None:
        """Undo `prepend`."""
        start, end = self._find([*place, 0]).start, self._find([*place, count - 1]).end
        if comma := re.compile(r"\s*, ?").match(self.text, end):
            end = comma.end()
        elif len(self.get(place)) > count:
            end = self._plain.index(",", end) + 1
        self._put(start, end, "")

    def _put(self, start: int, end: int, text: str) -> None:
        self._load(self.text[:start] + text + self.text[end:])

    def _find(self, place: Place) -> _Span:
        span = _Span(0, self._skip(0), len(self._plain))
        for step in place:
            at, number = self._skip(span.value + 1), 0
            while True:
                start, key = at, number
                if self._plain[span.value] == "{":
                    key, end = _read_at(self._plain, at)
                    at = self._skip(end)
                end = _read_at(self._plain, at)[1]
                if key == step:
                    break
                at, number = self._skip(end), number + 1
            span = _Span(start, at, end)
        return span

    def _skip(self, at: int) -> int:
        return _SEPARATOR.match(self._plain, at).end()  # type: ignore[union-attr]
