"""What is turned away in bulk is counted rather than recorded one by one, so that it cannot fill the disk."""

import time
from collections import Counter, defaultdict

from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.tasks import Tasks

_INTERVAL_SECONDS = 60


class Tally:
    """Each namespace's first count is recorded at once, and then at most one record an interval."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._counts: dict[Namespace, Counter[str]] = defaultdict(Counter)
        self._not_before: dict[str, float] = {}
        self.totals: Counter[str] = Counter()
        self._chores = Tasks()
        self._chores.every(0.5, self._record_what_is_due)

    def count(self, reason: str, namespace: Namespace | None = None) -> None:
        self._counts[namespace or self._log.namespaces.system][reason] += 1
        self.totals[reason] += 1

    async def close(self) -> None:
        await self._chores.cancel()
        self._not_before.clear()
        await self._record_what_is_due()

    async def _record_what_is_due(self) -> None:
        now = time.monotonic()
        for namespace in [one for one in self._counts if now >= self._not_before.get(one.id, 0)]:
            self._not_before[namespace.id] = now + _INTERVAL_SECONDS
            self._log.ledger.owe(Record(namespace, "tally", members({"counts": self._counts.pop(namespace)})))
