"""Large requests take turns for memory, and small ones never wait. No tenant can have more than half of it."""

from collections import Counter
from dataclasses import dataclass

from mcp_audit_proxy.protocol.frames import UNAVAILABLE, Refusal
from mcp_audit_proxy.tasks import until

LARGE_BYTES = 256 << 10
_WAIT_SECONDS = 30


class Bulk:
    def __init__(self, budget_bytes: int) -> None:
        self._budget = budget_bytes
        self.held: Counter[str] = Counter()

    def fits(self, tenant: str, size: int) -> bool:
        return self.held[tenant] + size <= self._budget // 2 and self.held.total() + size <= self._budget


@dataclass
class Room:
    """One request's share."""

    _bulk: Bulk
    _tenant: str
    _size: int = 0

    async def take(self, size: int) -> None:
        """Raises Refusal."""
        await until(lambda: self._bulk.fits(self._tenant, size), _WAIT_SECONDS)
        if not self._bulk.fits(self._tenant, size):
            reason = "too many large calls are in flight (max_buffered_bytes); this one was not run"
            raise Refusal(UNAVAILABLE, reason, 503)
        self._bulk.held[self._tenant] += size
        self._size = size

    def shrink_to(self, size: int) -> None:
        if size < self._size:
            self._bulk.held -= Counter({self._tenant: self._size - size})
            self._size = size
