"""Rates and concurrency, counted for each tenant, so that one's flood uses up only its own allowance."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from mcp_audit_proxy.protocol.frames import LIMITED, Refusal
from mcp_audit_proxy.settings import Limit


class Limited(Refusal):
    def __init__(self, message: str, retry_seconds: float) -> None:
        super().__init__(LIMITED, message, 429)
        self.retry_seconds = max(1, math.ceil(retry_seconds))


@dataclass(slots=True)
class Allowance:
    """A bucket that holds one period's calls and refills evenly, and a count of the calls in flight."""

    limit: Limit
    calls: float
    per_second: float
    left: float
    counted_at: float
    in_flight: int = 0


class Limiter:
    def __init__(self) -> None:
        # By the limit's value, so that a reload does not refill those that it leaves alone.
        self._allowances: dict[tuple[str, Limit], Allowance] = {}

    def take(self, tenant: str, limits: Sequence[Limit], *, paid: bool = False, runs: bool = True) -> list[Allowance]:
        """Count one call against every limit, or raise Limited and count it against none. `release` ends it.

        One that is `paid` for counts against no rate, and one that never `runs` against no concurrency.
        """
        now, allowances = time.monotonic(), []
        for limit in limits:
            if not (one := self._allowances.get((tenant, limit))):
                calls, seconds = limit.calls_per_period()
                self._allowances[tenant, limit] = one = Allowance(limit, calls, calls / seconds, calls, now)
            if runs and limit.concurrency is not None and one.in_flight >= limit.concurrency:
                raise Limited(f"at most {limit.concurrency} such calls may run at once; this one was not run", 1)
            if limit.rate and not paid:
                one.left, one.counted_at = min(one.calls, one.left + (now - one.counted_at) * one.per_second), now
                if one.left < 1:
                    raise Limited(
                        f"the limit of {limit.rate} is reached; the call was not run", (1 - one.left) / one.per_second
                    )
            allowances.append(one)
        for one in allowances:
            one.left -= not paid
            one.in_flight += runs
        return allowances


def release(allowances: Sequence[Allowance]) -> None:
    for one in allowances:
        one.in_flight -= 1
