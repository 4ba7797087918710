"""Large requests take turns for memory, and small ones never wait. No tenant can have more than half of it."""

import asyncio
from collections import Counter

from mcp_audit_proxy.protocol.frames import UNAVAILABLE, Refusal
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.tasks import until

LARGE_BYTES = 256 << 10
_WAIT_SECONDS = 30


class Bulk:
    def __init__(self, settings: Settings) -> None:
        self._budget = max(settings.max_buffered_bytes, 2 * settings.max_frame_bytes)
        self._held: Counter[str] = Counter()

    async def take(self, tenant: str, size: int) -> None:
        """Keep `size` bytes until the task that asks has ended, as it does with its request. Raises Refusal."""

        def fits() -> bool:
            return self._held[tenant] + size <= self._budget // 2 and self._held.total() + size <= self._budget

        def give_back(_: object) -> None:
            self._held -= Counter({tenant: size})

        await until(fits, _WAIT_SECONDS)
        if not fits():
            reason = "too many large calls are in flight (max_buffered_bytes); this one was not run"
            raise Refusal(UNAVAILABLE, reason, 503)
        task = asyncio.current_task()
        assert task
        self._held[tenant] += size
        task.add_done_callback(give_back)
