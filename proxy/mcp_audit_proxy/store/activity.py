"""Calls counted by the minute, hour and day, so that an overview costs the same however many there were.

A call counts once: at the time of its first outcome, and with that outcome. Each is counted for its namespace and
for the `scope` "", under each `dimension`:

    outcome      the `name` is the outcome
    speed        the number of digits in its microseconds, followed by the first of them
    tool         the `owner` is the upstream, and the `name` the tool as the leaf has it, or ""
    principal    the `owner` is the namespace's id
"""

import os
from hashlib import blake2b
from operator import index as whole
from typing import Any

from mcp_audit_proxy.store import index
from mcp_audit_proxy.store.database import Database, Snapshot, Statement
from mcp_audit_proxy.store.derived import STEP, Derived

MINUTE_US = 60_000_000
KEPT = {1: 90, 60: 8 * 24, 1440: 92}
"""For each length of slot, in minutes, how many are kept behind the log's newest record."""
FAILURES = ("tool_error", "error", "unknown")

_KEY = "grain, slot, scope, dimension, owner, name"
_MINUTE = f"CAST(%s ->> 'time' AS BIGINT) / {MINUTE_US}"
_NEWEST = f"(SELECT {_MINUTE % '{leaf}'} FROM records WHERE idx = ?)"
_GRAINS = " UNION ALL ".join(f"SELECT {grain} AS grain, {kept} AS kept" for grain, kept in KEPT.items())
_DIGITS = "CAST(fields ->> 'duration' AS TEXT)"

_ENDED = f"""
    SELECT {_MINUTE % "fields"} AS at_minute, ns, outcome, fields ->> 'principal' AS principal,
           fields ->> 'upstream' AS upstream, fields ->> 'tool' AS tool,
           CAST(length({_DIGITS}) AS TEXT) || substr({_DIGITS}, 1, 1) AS speed, count(*) AS calls
    FROM (
        SELECT ns, outcome, {{leaf}} AS fields FROM entries e JOIN records USING (idx)
        WHERE e.idx >= ? AND e.idx < ? AND outcome IS NOT NULL AND e.idx = (
            SELECT min(+r.idx) FROM entries r WHERE r.call = e.call AND r.outcome IS NOT NULL) {{once}}) closings
    GROUP BY 1, 2, 3, 4, 5, 6, 7
"""
_DIMENSIONS = " UNION ALL ".join(
    f"""SELECT at_minute, ns, '{dimension}' AS dimension, {owner} AS owner, COALESCE({dimension}, '') AS name,
               sum(calls) AS calls, sum(CASE WHEN outcome IN {FAILURES} THEN calls ELSE 0 END) AS failures
        FROM ended WHERE {condition} GROUP BY 1, 2, 4, 5"""
    for dimension, owner, condition in (
        ("outcome", "''", "TRUE"),
        ("speed", "''", "speed IS NOT NULL AND outcome <> 'denied'"),
        ("tool", "COALESCE(upstream, '')", "TRUE"),
        ("principal", "ns", "TRUE"),
    )
)
_COUNTS = f"""
    WITH ended AS ({_ENDED})
    SELECT grain, at_minute / grain, CASE own WHEN 1 THEN ns ELSE '' END, dimension, owner, name,
           CAST(sum(calls) AS BIGINT), CAST(sum(failures) AS BIGINT)
    FROM ({_DIMENSIONS}) dimensions CROSS JOIN ({_GRAINS}) grains CROSS JOIN (SELECT 0 AS own UNION ALL SELECT 1) scopes
    WHERE at_minute / grain >= {_NEWEST} / grain - kept
    GROUP BY 1, 2, 3, 4, 5, 6
"""
_ADD = f"""
    INSERT INTO activity {_COUNTS} ON CONFLICT ({_KEY})
    DO UPDATE SET calls = activity.calls + excluded.calls, failures = activity.failures + excluded.failures
"""
_TABLE = f"""
    CREATE TABLE activity (
        grain BIGINT, slot BIGINT, scope TEXT, dimension TEXT, owner TEXT, name TEXT,
        calls BIGINT NOT NULL, failures BIGINT NOT NULL, PRIMARY KEY ({_KEY})
    ) {{clustered}}
"""


def _step(start: int, end: int) -> list[Statement]:
    forget = f"DELETE FROM activity WHERE grain = %d AND slot < {_NEWEST} / %d - %d"
    return [(_ADD, (start, end, end - 1)), *((forget % (g, g, kept), (end - 1,)) for g, kept in KEPT.items())]


ACTIVITY = Derived("counted", ["activity"], [_TABLE], _step)
ALL_DERIVED = (index.INDEX, ACTIVITY)


async def catch_up(database: Database) -> None:
    """Count every call that had ended before this."""
    start, size = await ACTIVITY.extent(database)
    if start < size:
        await index.catch_up(database)
        await ACTIVITY.extend(database, start, size)


async def is_sound(reader: Snapshot, indexed: int) -> bool:
    """Whether the table is what the leaves give. The first `indexed` records' index must be known to be right."""
    size, _ = await ACTIVITY.extent(reader)
    if size > indexed:
        # The index is about to be made again, and there is nothing to compare with until it has been.
        return True
    due, secret = 0, os.urandom(16)
    for start in range(0, size, STEP):
        due += _weight(await reader.fetch(_COUNTS, start, min(size, start + STEP), size - 1), secret)
    try:
        async for rows in reader.batches("SELECT * FROM activity", STEP):
            due -= _weight(rows, secret) if size else 0
    except TypeError:
        return False
    return not due


def _weight(rows: list[Any], secret: bytes) -> int:
    """Each count times a secret number for its key. Such sums agree only if the counts do, and take no memory."""
    total = 0
    for *key, calls, failures in rows:
        digest = blake2b(repr(key).encode(), key=secret, digest_size=32).digest()
        total += int.from_bytes(digest[:16]) * whole(calls) + int.from_bytes(digest[16:]) * whole(failures)
    return total
