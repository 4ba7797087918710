"""How many calls the proxy takes on. The last quarter of its room is kept from tenants who hold much already."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sized

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.protocol.frames import UNAVAILABLE, Refusal

_RECOUNT_SECONDS = 0.05


class Capacity:
    def __init__(self, max_calls: int, open_calls: Sized, callers: Callable[[], Iterable[Identity]]) -> None:
        """`callers` gives the caller of each call in flight."""
        self._max_calls = max_calls
        self._open_calls = open_calls
        self._callers = callers
        self._crowded_at = max_calls - max_calls // 4
        self._held: Counter[str] = Counter()
        self._counted_at = 0.0
        self.draining = False

    def check(self, identity: Identity) -> None:
        if self.draining:
            raise Refusal(UNAVAILABLE, "the proxy is shutting down; the call was not run", 503)
        if (count := len(self._open_calls)) < self._crowded_at:
            return
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            self._held, self._counted_at = Counter(one.tenant.id for one in self._callers()), time.monotonic()
        if count >= self._max_calls or self._held[identity.tenant.id] > self._max_calls // 8:
            raise Refusal(UNAVAILABLE, "too many calls are in flight (max_calls); this one was not run", 503)
