"""A two-way line of frames to one server, such as a child's standard streams."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias

from mcp_audit_proxy.protocol.lines import Overlong
from mcp_audit_proxy.upstreams.base import Failure


class Receiver(Protocol):
    def line_received(self, line: bytes | Overlong) -> None: ...

    def undelivered(self, frame: bytes, failure: Failure) -> None:
        """One frame that was written did not get through."""

    def channel_closed(self, reason: str) -> None:
        """Called once. `reason` completes a sentence about the upstream, and is shown to clients."""


class Channel(Protocol):
    def write(self, frame: bytes) -> None: ...

    async def close(self) -> None: ...


Connect: TypeAlias = Callable[[str, Receiver], Awaitable[Channel]]
"""Opens a channel for a namespace. Raises Failure."""
