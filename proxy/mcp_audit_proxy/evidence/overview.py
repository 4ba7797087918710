"""Calls over time, and who made the most, read from the table `activity`."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mcp_audit_proxy.evidence.calls import calls_at
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import TOMBSTONE_BYTES
from mcp_audit_proxy.store import activity
from mcp_audit_proxy.store.activity import FAILURES, MINUTE_US

_BUSIEST = 8
# A tool that was called before it was listed has another name in each namespace's leaves.
_TOOLS_MERGED = 200
_SUMS = "CAST(sum(calls) AS BIGINT), CAST(sum(failures) AS BIGINT)"


class Period(NamedTuple):
    """The last `parts` parts, each of `slots` slots of `grain` minutes."""

    grain: int
    slots: int
    parts: int


PERIODS = {
    "1h": Period(1, 1, 60),
    "24h": Period(60, 1, 24),
    "7d": Period(60, 4, 42),
    "30d": Period(1440, 1, 30),
    "90d": Period(1440, 2, 45),
}


@dataclass
class Part:
    since_us: int
    until_us: int
    outcomes: Counter[str] = field(default_factory=Counter)
    speeds: Counter[str] = field(default_factory=Counter)

    @property
    def calls(self) -> int:
        return self.outcomes.total()

    @property
    def failures(self) -> int:
        return sum(self.outcomes[outcome] for outcome in FAILURES)

    def percentile_ms(self, percent: int) -> float | None:
        """Only the first digit of each duration is known, so this is read between two such steps."""
        rank = self.speeds.total() * percent / 100
        for digits, first, count in sorted((int(name[:-1]), int(name[-1]), n) for name, n in self.speeds.items()):
            if rank <= count:
                return (first + rank / count) * 10.0 ** (digits - 4)
            rank -= count
        return None


class Busy(NamedTuple):
    owner: str | None
    """A tool's upstream, or a principal's namespace."""
    name: str | None
    """None if it was erased."""
    calls: int
    failures: int


@dataclass(frozen=True)
class Overview:
    whole: Part
    parts: list[Part]
    tools: list[Busy]
    principals: list[Busy]
    namespaces: list[Busy]
    upstreams: list[Busy]


async def overview(log: Log, only: Namespace | None, period: Period) -> Overview:
    await activity.catch_up(log.database)
    part_us = period.slots * period.grain * MINUTE_US
    first = time.time_ns() // 1000 // part_us - period.parts + 1
    parts = [Part(n * part_us, (n + 1) * part_us) for n in range(first, first + period.parts)]
    whole = Part(parts[0].since_us, parts[-1].until_us)
    slots = list(range(first * period.slots, (first + period.parts) * period.slots))

    async def sums(dimension: str, by: str, limit: int = 1 << 62, example: str = "NULL") -> list[Any]:
        query = f"""
            SELECT *, {example} FROM (
                SELECT {by}, {_SUMS} FROM activity WHERE grain = ? AND slot {{one_of}} AND scope = ? AND dimension = ?
                GROUP BY {by} ORDER BY sum(calls) DESC, {by} LIMIT {limit}) sums"""
        return await log.database.fetch(query, period.grain, slots, only.id if only else "", dimension)

    async def named(dimension: str, limit: int) -> list[Busy]:
        """A blinded name is read from a recent call that has it, and has not been erased."""
        example = f"""(
            SELECT max(idx) FROM (
                SELECT idx FROM calls c WHERE c.{dimension} = sums.name AND sums.name LIKE '#%'
                ORDER BY idx DESC LIMIT 50
            ) newest JOIN records USING (idx) WHERE length(sealed) > {TOMBSTONE_BYTES})"""
        rows = await sums(dimension, "owner, name", limit, example)
        calls = {call.index: call async for call in calls_at(log, [row[-1] for row in rows if row[-1] is not None])}
        merged: dict[tuple[str | None, str | None], Counter[str]] = defaultdict(Counter)
        for owner, name, count, failures, idx in rows:
            if name.startswith("#"):
                name = getattr(calls.get(idx), dimension, None)
            owner = await log.namespaces.name_of(owner) if dimension == "principal" else owner
            merged[owner, name].update(calls=count, failures=failures)
        found = (Busy(*key, one["calls"], one["failures"]) for key, one in merged.items())
        return sorted(found, key=lambda one: -one.calls)[:_BUSIEST]

    for dimension in ("outcome", "speed"):
        for slot, name, count, *_ in await sums(dimension, "slot, name"):
            for part in (whole, parts[slot // period.slots - first]):
                (part.speeds if dimension == "speed" else part.outcomes)[name] += count
    namespaces = await sums("principal", "owner", _BUSIEST)
    return Overview(
        whole,
        parts,
        await named("tool", _TOOLS_MERGED),
        await named("principal", _BUSIEST),
        [Busy(None, await log.namespaces.name_of(ns), calls, failures) for ns, calls, failures, _ in namespaces],
        [Busy(None, name, calls, failures) for name, calls, failures, _ in await sums("tool", "owner")],
    )
