"""The gateway's view of a client, whichever front it came in by."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import Refusal
from mcp_audit_proxy.protocol.sse import Event

Headers = Sequence[tuple[str, str]]

JSON = ("Content-Type", "application/json")
CALL_ID_HEADER = "X-Audit-Call-Id"


class Caller(Struct):
    identity: Identity
    headers: Mapping[str, str]
    session_id: str | None = None
    """As the client knows it."""
    label: str | None = None
    client: str | None = None
    parent: str | None = None
    """The call that this one is made for."""


class Answer(Struct):
    """A whole answer, as opposed to one that was streamed into a sink."""

    status: int
    body: bytes = b""
    headers: Headers = ()
    lacking: str | None = None
    """The scope for want of which it is a refusal."""


class Sink(Protocol):
    """Where a streamed answer goes. Once the client has gone, what is sent is dropped."""

    gone: bool
    on_gone: Callable[[], None] | None

    async def open(self, status: int, headers: Headers, *, lone: bool) -> None:
        """`lone` promises at most one frame, which may then be sent as plain JSON."""

    async def send(self, frame: bytes | None, event: Event | None) -> None:
        """Send a frame, in the upstream's own event if it came in one. With no frame, send the event alone."""


def refusal_answer(refusal: Refusal, raw_id: bytes = b"null", call_id: str | None = None) -> Answer:
    headers = [JSON]
    if call_id:
        headers.append((CALL_ID_HEADER, call_id))
    if refusal.retry_seconds:
        headers.append(("Retry-After", str(refusal.retry_seconds)))
    return Answer(
        refusal.status, frames.error_frame(raw_id, refusal.code, str(refusal), refusal.data), headers, refusal.lacking
    )
