"""HTTP/1.1 messages in both directions. llhttp reads every head and every chunk, and rejects what is ambiguous.

A peer's heads mostly differ only in their Content-Length. Such a head is not read again, and comes back as the same
object, so whatever was worked out from it can be kept too.
"""

import re
import zlib
from collections.abc import Collection
from contextlib import suppress

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser
from msgspec import Struct
from multidict import CIMultiDict, CIMultiDictProxy

MAX_HEAD_BYTES = 128 << 10
_SMALL_BYTES, _PIECE_BYTES = 128 << 10, 256 << 10
_MAX_LENGTH_DIGITS = 18
_HEAD_END = re.compile(rb"\n\r?\n")
_CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Malformed(Exception):
    """Its message quotes nothing that was sent."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.status = status


class Head(Struct, eq=False):
    method: str
    target: str
    status: int
    """0 in a request."""
    headers: CIMultiDictProxy[str]
    """All but Content-Length."""
    is_old: bool
    """Whether it is from before HTTP/1.1, and so knows no chunks."""
    keep_alive: bool
    chunked: bool
    compressed: bool
    has_body: bool
    """False for the statuses that never have one."""


def render_head(start: str, headers: Collection[tuple[str, str]], length: int | None) -> bytes:
    """Raises ValueError if a header would not stay one line."""
    text = "\r\n".join((start, *map(": ".join, headers)))
    if text.count("\n") != len(headers) or text.count("\r") != len(headers):
        raise ValueError("a header holds a line break")
    end = "\r\n\r\n" if length is None else f"\r\nContent-Length: {length}\r\n\r\n"
    return (text + end).encode(errors="surrogateescape")


class _Fields:
    """What llhttp finds in one head."""

    def __init__(self) -> None:
        self.target = b""
        self.items: list[tuple[str, str]] = []
        self.complete = False

    def on_url(self, url: bytes) -> None:
        self.target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.items.append((name.decode(), value.rstrip(b" \t").decode(errors="surrogateescape")))

    def on_headers_complete(self) -> None:
        self.complete = True


def _parse_head(raw: bytes, *, request: bool) -> tuple[Head, str | None]:
    """Also return its Content-Length. Servers are forgiven what cannot make one answer pass for two."""
    fields = _Fields()
    parser = HttpRequestParser(fields) if request else HttpResponseParser(fields)
    if not request:
        parser.set_dangerous_leniencies(lenient_headers=True, lenient_optional_cr_before_lf=True)
    try:
        # An offer to upgrade is passed over. Java's client makes one with every request.
        with suppress(HttpParserUpgrade):
            parser.feed_data(raw)
    except HttpParserError as error:
        raise Malformed(f"not valid HTTP: {error}") from None
    if not fields.complete:
        raise Malformed("not valid HTTP")
    headers, is_old = CIMultiDict(fields.items), parser.get_http_version() != "1.1"
    length, codings = headers.pop("Content-Length", None), _joined(headers, "Transfer-Encoding")
    if isinstance(parser, HttpResponseParser):
        method, status = "", parser.get_status_code()
    elif codings and (is_old or codings != "chunked"):
        raise Malformed("not valid HTTP: only HTTP/1.1's chunked transfer coding is understood")
    elif (hosts := len(headers.getall("Host", ()))) > 1 or not (hosts or is_old):
        raise Malformed("not valid HTTP: it takes one Host header")
    else:
        method, status = parser.get_method().decode(), 0
    target = fields.target.decode(errors="surrogateescape")
    keep_alive = not is_old and "close" not in _joined(headers, "Connection")
    chunked, compressed = codings.endswith("chunked"), _joined(headers, "Content-Encoding") in ("gzip", "deflate")
    has_body = request or (status >= 200 and status not in (204, 304))
    head = Head(method, target, status, CIMultiDictProxy(headers), is_old, keep_alive, chunked, compressed, has_body)
    return head, length


def _joined(headers: CIMultiDict[str], name: str) -> str:
    return ",".join(headers.getall(name, ())).lower()


class _Chunks:
    """What llhttp finds in a chunked body."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.ended = False

    def on_message_begin(self) -> None:
        if self.ended:
            raise Malformed("another message follows")

    def on_message_complete(self) -> None:
        self.ended = True


class Reader:
    """Add what arrives to `buffer`. Take a head, and then its body to the end. Any method may raise Malformed."""

    def __init__(self, *, requests: bool) -> None:
        self._requests = requests
        self.buffer = b""
        self.length: int | None = None
        """What the last head declared."""
        self.ended = True
        """Whether all of its body has been taken."""
        self.reusable = True
        """Whether it is known where the next message begins."""
        self._last: Head | None = None
        self._before = self._after = b""
        """The last head's bytes, on either side of its length."""
        self._searched = 0
        self._left: int | None = None
        self._chunks: tuple[HttpRequestParser, _Chunks] | None = None
        self._inflater: zlib._Decompress | None = None
        self._is_empty = True
        """Whether the inflater has been given nothing yet."""

    def head(self) -> Head | None:
        """None until a whole one has arrived."""
        if not (head := self._same_head() or self._new_head()):
            return None
        self._left, self._searched, self.ended = self.length, 0, False
        if not head.has_body or (self._left is None and self._requests and not head.chunked):
            self._left = 0
        if self._left == 0:
            self.ended = True
        elif self._left is None:
            self._begin_unsized(head)
        if head.compressed and not self.ended:
            self._inflater, self._is_empty = zlib.decompressobj(_GZIP_OR_ZLIB), True
        return head

    def small_body(self, limit_bytes: int) -> bytes:
        """The body if it is small, plain, and has all arrived. If not, nothing is taken."""
        buffer, left = self.buffer, self._left
        if not left or left > len(buffer) or left > limit_bytes or left > _SMALL_BYTES or self._inflater:
            return b""
        self.buffer, self._left, self.ended = buffer[left:], 0, True
        return buffer[:left]

    def piece(self, *, closed: bool) -> bytes:
        """The next of the body, which is nothing if more must arrive first. `closed` says that no more will."""
        inflater = self._inflater
        piece = (inflater and inflater.unconsumed_tail) or self._unframed(closed)
        self.ended = self._left == 0
        self._is_empty &= not piece
        if inflater and not self._is_empty:
            try:
                piece = inflater.decompress(piece, _PIECE_BYTES)
            except zlib.error:
                raise Malformed("its body is badly encoded") from None
            if inflater.unused_data or (self.ended and not piece and not inflater.eof):
                raise Malformed("its body is badly encoded")
            self.ended &= inflater.eof
        if self.ended:
            self._inflater = None
        elif closed and not piece and not self.buffer:
            raise Malformed("its body was cut short")
        return piece

    def _same_head(self) -> Head | None:
        buffer, end, length = self.buffer, len(self._before), None
        if not self._last or not buffer.startswith(self._before):
            return None
        if after := self._after:
            digits = buffer[end : end + _MAX_LENGTH_DIGITS].partition(b"\r")[0]
            if not digits.isdigit() or not buffer.startswith(after, end := end + len(digits)):
                return None
            end, length = end + len(after), int(digits)
        self.buffer, self.length = buffer[end:], length
        return self._last

    def _new_head(self) -> Head | None:
        self.buffer = buffer = self.buffer.lstrip(b"\r\n")
        # A peer that speaks TLS or another protocol would otherwise wait for ever.
        line_end = buffer.find(b"\n")
        if (buffer and not buffer[:1].isalpha()) or (line_end > 0 and buffer.find(b"HTTP/", 0, line_end) < 0):
            raise Malformed("not valid HTTP")
        if not (found := _HEAD_END.search(buffer, self._searched, MAX_HEAD_BYTES)):
            if len(buffer) >= MAX_HEAD_BYTES:
                raise Malformed(f"its headers have more than {MAX_HEAD_BYTES} bytes", 431)
            self._searched = max(0, len(buffer) - 2)
            return None
        raw, self.buffer = buffer[: found.end()], buffer[found.end() :]
        head, length = _parse_head(raw, request=self._requests)
        self._last, self._before, self._after, self.length = head, raw, b"", None
        if length is not None:
            self.length = int(length.lstrip("0") or 0)
            if (at := raw.lower().find(b"\r\ncontent-length: %b\r\n" % length.encode())) >= 0:
                at += len(b"\r\ncontent-length: ")
                self._before, self._after = raw[:at], raw[at + len(length) :]
            else:
                self._last = None
        return head

    def _begin_unsized(self, head: Head) -> None:
        """Its chunks say where it ends, or else the connection's end does."""
        self._chunks, self.reusable = None, head.chunked
        if head.chunked:
            parser = HttpRequestParser(chunks := _Chunks())
            parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=not self._requests)
            parser.feed_data(_CHUNKED)
            self._chunks = parser, chunks

    def _unframed(self, closed: bool) -> bytes:
        buffer, left = self.buffer, self._left
        if left is not None:
            self.buffer, self._left = buffer[left:], max(0, left - len(buffer))
            return buffer[:left]
        self.buffer = b""
        if not self._chunks:
            self._left = 0 if closed else None
            return buffer
        parser, chunks = self._chunks
        try:
            parser.feed_data(buffer)
        except HttpParserError:
            # llhttp does not say where a body ended, so what was sent behind it without waiting is lost.
            self.reusable = False
            if not chunks.ended:
                raise Malformed("its chunks are not valid") from None
        self._left = 0 if chunks.ended else None
        piece = b"".join(chunks.pieces)
        chunks.pieces.clear()
        return piece
