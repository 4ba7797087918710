"""Edits JSON text without reading its values: each untouched one keeps its bytes and its place.

Only white space between the members of an edited object is lost. The text must already have passed
`frames.parse`, so that it is valid and has no repeated keys.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import msgspec

Edits: TypeAlias = dict[str, "bytes | Edits | None"]
"""For each key: JSON text to put there, edits to make inside it, or None to remove it."""

_Raw = msgspec.Raw
_encode = msgspec.json.encode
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
    if b"\0" in text or b"\\u" not in text:
        return text
    hidden = text.replace(b"\\\\", b"\0\0")
    return _LONE_SURROGATE.sub(rb"\\ufffd", hidden).replace(b"\0\0", b"\\\\")


def _members(text: bytes | msgspec.Raw) -> dict[str, Any]:
    try:
        return _object(text)
    except msgspec.DecodeError:
        members = _object(mend_surrogates(whole := bytes(text)))
        return dict(zip(members, _originals(whole, members.values(), _before_member), strict=True))


def _originals(text: bytes, mended: Iterable[msgspec.Raw], skip: Callable[..., Any]) -> Iterator[msgspec.Raw]:
    """Mending changes no lengths, so each mended value shows where the real one ends."""
    end = 0
    for value in mended:
        start = skip(text, end).end()
        yield _Raw(text[start : (end := start + len(value))])


def member(text: bytes, *path: str) -> bytes:
    """Return the text of the value at `path`. Raises KeyError if there is none."""
    for key in path:
        text = _members(text)[key]
    return bytes(text)


def elements(text: bytes) -> list[bytes]:
    """Return the text of each element of an array."""
    return list(map(bytes, _originals(text, _array(mend_surrogates(text)), _before_element)))


def array(items: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def edit(text: bytes, edits: Edits) -> bytes:
    """Return an object's text with `edits` made. A new key goes last."""
    return _encode(_edited(_members(text), edits)) if edits else text


def _edited(members: dict[str, Any], edits: Edits) -> dict[str, Any]:
    for key, change in edits.items():
        if isinstance(change, bytes):
            members[key] = _Raw(change)
        elif change is None:
            members.pop(key, None)
        else:
            inner = members.get(key)
            members[key] = _edited(_members(inner) if inner and memoryview(inner)[0] == 0x7B else {}, change)
    return members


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
