"""Reads an HTTP request, within its limits, and so that an upstream cannot read it differently."""

import asyncio
import re
from collections.abc import Mapping

from msgspec import Struct
from multidict import CIMultiDict, CIMultiDictProxy

from mcp_audit_proxy.fronts.bulk import LARGE_BYTES, Room
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.fronts.guard import Guard
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import HEADER_MISMATCH, INVALID_REQUEST, Refusal
from mcp_audit_proxy.protocol.http import Malformed

_MAX_LABEL_LENGTH = 200
_QUIET_SECONDS = 60
# Another charset would let the upstream read other text than the proxy did.
_JSON_TYPE = re.compile(r'application/json\s*(;\s*charset="?utf-?8"?\s*)?;?', re.IGNORECASE)
_SINGLE_HEADERS = ("Mcp-Method", "Mcp-Name", "MCP-Protocol-Version", "Content-Type")


class Knock(Struct):
    """What a request to an MCP endpoint says in its head, under one set of settings."""

    guard: Guard
    """Each reload makes a new one."""
    name: str
    legacy: bool
    secret: str
    user: str | None
    session_id: str | None
    label: str | None
    client: str | None
    headers: Mapping[str, str]
    objection: tuple[int, str, int] | None
    """The code, reason and status with which a POST is refused."""

    @classmethod
    def of(cls, request: Request, guard: Guard, name: str, *, legacy: bool, forwarded: bool) -> "Knock":
        """`forwarded` says whether its headers may go upstream."""
        headers, (secret, user) = request.headers, credential(request)
        label, client = _text(_option(request, "session", "X-Audit-Session")), _text(headers.get("User-Agent"))
        kept = _without(secret, headers) if forwarded and secret else headers
        session_id, objection = headers.get("Mcp-Session-Id"), _objection(headers, forwarded)
        return cls(guard, name, legacy, secret, user, session_id, label, client, kept, objection)


async def read(request: Request, limit_bytes: int, room: Room | None = None) -> bytes:
    """Raises Refusal. A large body takes `room` for all that it can become, before the rest of it is read."""
    connection, reader = request.connection, request.connection.reader
    if (reader.length or 0) > limit_bytes:
        raise frames.too_large(limit_bytes)
    chunks: list[bytes] = []
    size, needed = 0, room
    try:
        waits = "Expect" in request.headers and not (request.head.is_old or reader.ended or reader.buffer)
        if waits and not connection.transport.is_closing():
            connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not reader.ended:
            if needed and size > LARGE_BYTES:
                await needed.take((None if request.head.compressed else reader.length) or limit_bytes)
                needed = None
            async with asyncio.timeout(_QUIET_SECONDS):
                chunks.append(await connection.piece())
            size += len(chunks[-1])
            if size > limit_bytes:
                raise frames.too_large(limit_bytes)
    except (Malformed, TimeoutError):
        raise Refusal(INVALID_REQUEST, "the request's body was cut short or badly encoded") from None
    except Refusal as refusal:
        refusal.raw_id = frames.outer_id(b"".join(chunks[:2])) or b"null"
        raise
    if room:
        room.shrink_to(size)
    return b"".join(chunks)


def _objection(headers: CIMultiDictProxy[str], forwarded: bool) -> tuple[int, str, int] | None:
    if (kind := headers.get("Content-Type", "")) != "application/json" and not _JSON_TYPE.fullmatch(kind):
        return INVALID_REQUEST, "Content-Type must be application/json, in UTF-8", 415
    # We read the first of two, and an upstream might read the last.
    for name in _SINGLE_HEADERS if forwarded else ():
        if len(headers.getall(name, ())) > 1:
            return HEADER_MISMATCH, f"the {name} header is repeated", 400
    return None


def _without(secret: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """Some clients repeat the token in a header of another name, and it must not go upstream in that."""
    if "\n".join(headers.values()).count(secret) == 1:
        return headers
    return CIMultiDict([item for item in headers.items() if secret not in item[1]])


def _option(request: Request, parameter: str, header: str) -> str | None:
    """What a caller may say in the query or in a header."""
    if request.query_string and parameter in request.query:
        return request.query[parameter]
    return request.headers.get(header)


def _text(value: str | None) -> str | None:
    if not value:
        return None
    return (value if value.isascii() else value.encode(errors="replace").decode())[:_MAX_LABEL_LENGTH]


def credential(request: Request) -> tuple[str, str | None]:
    """The bearer token, or nothing; and the user that it picks, if any."""
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else "", _option(request, "user", "X-Audit-User")
