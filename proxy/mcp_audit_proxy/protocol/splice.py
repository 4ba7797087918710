"""Edits JSON text in place: every byte outside an edited value stays as it was.

The text must already have passed `frames.parse`, so it is valid and has no repeated keys.
"""

import re
from typing import Any, TypeAlias

import msgspec
import orjson

Edits: TypeAlias = dict[str, "bytes | Edits | None"]
"""For each key: JSON text to put there, edits to make inside it, or None to remove it."""

_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_before_member = re.compile(rb'\s*[{,]\s*"(?:[^"\\]++|\\.)*+"\s*:\s*').match
_before_element = re.compile(rb"\s*[\[,]\s*").match
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)


def mend_surrogates(text: bytes) -> bytes:
    """Return text of the same length with U+FFFD for each lone surrogate escape.

    JavaScript writes such an escape whenever it cuts a string inside an emoji, and fast
    parsers refuse it. Only the copy that we read is mended, never the one that we relay.
    """
    if b"\0" in text:
        return text
    hidden = text.replace(b"\\\\", b"\0\0")
    return _LONE_SURROGATE.sub(rb"\\ufffd", hidden).replace(b"\0\0", b"\\\\")


def _split(decode: Any, text: bytes) -> Any:
    try:
        return decode(text)
    except msgspec.DecodeError:
        return decode(mend_surrogates(text))


def member(text: bytes, *path: str) -> bytes:
    """Return the text of the value at `path`. Raises KeyError if there is none."""
    for wanted in path:
        end = 0
        for key, value in _split(_object, text).items():
            start = _before_member(text, end).end()  # type: ignore[union-attr]
            end = start + len(value)
            if key == wanted:
                text = text[start:end]
                break
        else:
            raise KeyError(wanted)
    return text


def elements(text: bytes) -> list[bytes]:
    """Return the text of each element of an array."""
    found = []
    end = 0
    for value in _split(_array, text):
        start = _before_element(text, end).end()  # type: ignore[union-attr]
        end = start + len(value)
        found.append(text[start:end])
    return found


def array(items: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def edit(text: bytes, edits: Edits) -> bytes:
    """Return an object's text with `edits` made. A new key goes last."""
    if not edits:
        return text
    members = _split(_object, text)
    parts = []
    copied = end = 0
    left = len(edits)
    kept = False
    for key, value in members.items():
        before = end
        start = _before_member(text, end).end()  # type: ignore[union-attr]
        end = start + len(value)
        if key not in edits:
            kept = True
        elif (change := edits[key]) is None:
            # The member leaves with the comma before it or, if it comes first, the one after it.
            parts.append(text[copied : before if kept else text.index(b'"', before)])
            following = None if kept else _before_element(text, end)
            copied = following.end() if following else end
            left -= 1
        else:
            if not isinstance(change, bytes):
                change = edit(text[start:end], change) if text[start] == 0x7B else _new_object(change)
            parts += (text[copied:start], change)
            copied = end
            kept = True
            left -= 1
            if not left:
                break
    if left and (added := _new_members(edits, members)):
        close = text.rindex(b"}")
        parts += (text[copied:close], b"," if kept else b"", added)
        copied = close
    parts.append(text[copied:])
    return b"".join(parts)


def _new_object(edits: Edits) -> bytes:
    return b"{%b}" % _new_members(edits, ())


def _new_members(edits: Edits, present: Any) -> bytes:
    added = b""
    for key, change in edits.items():
        if change is not None and key not in present:
            value = change if isinstance(change, bytes) else _new_object(change)
            added += b",%b:%b" % (orjson.dumps(key), value)
    return added[1:]


def merge(first: Edits, second: Edits) -> Edits:
    """Return both sets of edits as one. Where they disagree, `second` wins."""
    merged = first | second
    for key, change in second.items():
        if isinstance(change, dict) and isinstance(earlier := first.get(key), dict):
            merged[key] = merge(earlier, change)
    return merged


def one_line(text: bytes) -> bytes:
    """Line breaks in valid JSON are white space, which line-based transports cannot carry."""
    return text.replace(b"\n", b" ").replace(b"\r", b" ")
