"""Reads an HTTP request, within its limits, and so that an upstream cannot read it differently."""

import asyncio
import re
from collections.abc import Mapping

from aiohttp import web
from multidict import CIMultiDict

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.fronts.bulk import LARGE_BYTES, Room
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import HEADER_MISMATCH, INVALID_REQUEST, Refusal

_MAX_LABEL_LENGTH = 200
_QUIET_SECONDS = 60
# Another charset would let the upstream read other text than the proxy did.
_JSON_TYPE = re.compile(r'application/json\s*(;\s*charset="?utf-?8"?\s*)?;?', re.IGNORECASE)
_SINGLE_HEADERS = ("Mcp-Method", "Mcp-Name", "MCP-Protocol-Version", "Content-Type")


def read_now(request: web.BaseRequest, limit_bytes: int) -> bytes:
    """The body, if it has arrived with the headers, as a small one usually has."""
    content = request.content
    whole = content.is_eof() and content.total_bytes <= limit_bytes and not content.exception()
    return content.read_nowait() if whole else b""


async def read(request: web.BaseRequest, limit_bytes: int, room: Room | None = None) -> bytes:
    """Raises Refusal. A large body takes `room` for all that it can become, before the rest of it is read."""
    if (request.content_length or 0) > limit_bytes:
        raise frames.too_large(limit_bytes)
    chunks: list[bytes] = []
    size, content, needed = 0, request.content, room
    try:
        if not content.is_eof() and "Expect" in request.headers and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not content.at_eof():
            if needed and size > LARGE_BYTES:
                known = None if "Content-Encoding" in request.headers else request.content_length
                await needed.take(known or limit_bytes)
                needed = None
            async with asyncio.timeout(_QUIET_SECONDS):
                chunks.append(await content.readany())
            size += len(chunks[-1])
            if size > limit_bytes:
                raise frames.too_large(limit_bytes)
    except (ConnectionError, TimeoutError, web.RequestPayloadError):
        raise Refusal(INVALID_REQUEST, "the request's body was cut short or badly encoded") from None
    except Refusal as refusal:
        refusal.raw_id = frames.outer_id(b"".join(chunks[:2])) or b"null"
        raise
    if room:
        room.shrink_to(size)
    return b"".join(chunks)


def objection(request: web.BaseRequest, endpoint: Endpoint) -> Refusal | None:
    """What is wrong with a POST's headers, if anything."""
    headers = request.headers
    if (kind := headers.get("Content-Type", "")) != "application/json" and not _JSON_TYPE.fullmatch(kind):
        return Refusal(INVALID_REQUEST, "Content-Type must be application/json, in UTF-8", 415)
    # We read the first of two, and an upstream might read the last.
    for name in _SINGLE_HEADERS if endpoint.forwards_headers else ():
        if len(headers.getall(name, ())) > 1:
            return Refusal(HEADER_MISMATCH, f"the {name} header is repeated")
    return None


def without(secret: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """Some clients repeat the token in a header of another name, and it must not go upstream in that."""
    if "\n".join(headers.values()).count(secret) == 1:
        return headers
    return CIMultiDict([item for item in headers.items() if secret not in item[1]])


def option(request: web.BaseRequest, parameter: str, header: str) -> str | None:
    """What a caller may say in the query or in a header."""
    if request.rel_url.raw_query_string and parameter in request.query:
        return request.query[parameter]
    return request.headers.get(header)


def caller_of(request: web.BaseRequest, identity: Identity) -> Caller:
    headers = request.headers
    label = option(request, "session", "X-Audit-Session")
    return Caller(identity, headers, headers.get("Mcp-Session-Id"), _text(label), _text(headers.get("User-Agent")))


def _text(value: str | None) -> str | None:
    if not value:
        return None
    return (value if value.isascii() else value.encode(errors="replace").decode())[:_MAX_LABEL_LENGTH]


def credential(request: web.BaseRequest) -> tuple[str, str | None]:
    """The bearer token, or nothing; and the user that it picks, if any."""
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else "", option(request, "user", "X-Audit-User")
