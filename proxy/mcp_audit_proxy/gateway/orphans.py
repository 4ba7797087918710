"""A call left open by a writer that has died becomes `unknown` within a minute.

Each process says every few seconds that it is alive, while it has anything to be alive for.
"""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import orjson

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.gateway.journal import Journal
from mcp_audit_proxy.gateway.recall import recall_call
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.ledger.writer import Change
from mcp_audit_proxy.store import index
from mcp_audit_proxy.tasks import Tasks

_BEAT_SECONDS = 5
DEAD_AFTER_SECONDS = 20
_BATCH = 500


async def living_writers(log: Log) -> dict[str, dict[str, Any]]:
    """What each running process last said about itself."""
    rows = await log.database.fetch("SELECT id, sealed FROM writers")
    said = {writer: orjson.loads(log.namespaces.system.unseal(sealed, writer.encode())) for writer, sealed in rows}
    return {writer: status for writer, status in said.items() if time.time() - status["seen"] < DEAD_AFTER_SECONDS}


async def close_orphans(log: Log, own_id: str = "", own_calls: Collection[str] = ()) -> None:
    """`own_calls` must have been taken before this call, so that none can end unseen in between."""
    await index.catch_up(log.database)
    before_us = int((time.time() - DEAD_AFTER_SECONDS) * 1e6)
    query = """
        SELECT idx, call, {leaf} ->> 'writer' FROM calls JOIN records USING (idx)
        WHERE outcome = 'pending' AND CAST({leaf} ->> 'time' AS BIGINT) < ?
    """
    if not (old := await log.database.fetch(query, before_us)):
        return
    living = (await living_writers(log)).keys() - {own_id}
    orphans = [idx for idx, call, writer in old if writer not in living and call not in own_calls]
    for start in range(0, len(orphans), _BATCH):
        records = [await _unknown(log, idx) for idx in orphans[start : start + _BATCH]]

        async def add(change: Change, records: list[Record] = records) -> None:
            change.records += records

        await log.ledger.transact(add)
    await index.catch_up(log.database)


async def _unknown(log: Log, idx: int) -> Record:
    call, _ = await recall_call(log, idx)
    fields, context = members({"outcome": "unknown", "size": 0}), members({"reason": "its proxy stopped running"})
    return Record(call.namespace, "result", call.fields + fields, call.context + context)


class Heartbeat:
    def __init__(self, log: Log, journal: Journal, status: Callable[[], Mapping[str, Any]]) -> None:
        """`status` is shown by the `status` command. While it is empty and no call is open, nothing is written."""
        self._log = log
        self._journal = journal
        self._status = status
        self._written = False
        self._closed = False
        self._chores = Tasks()
        self._chores.every(_BEAT_SECONDS, self.beat)
        self._chores.every(_BEAT_SECONDS, self._sweep)

    async def beat(self) -> None:
        status, writer = self._status(), self._journal.writer_id
        if not status and not self._journal.open_calls:
            return
        sealed = self._log.namespaces.system.seal(orjson.dumps({**status, "seen": time.time()}), writer.encode())
        living = [] if self._written else [list(await living_writers(self._log))]

        async def write(change: Change) -> None:
            if living:
                change.execute("DELETE FROM writers WHERE NOT id {one_of}", *living)
            change.execute("DELETE FROM writers WHERE id = ?", writer)
            change.insert("writers", [(writer, sealed)])

        await self._log.ledger.transact(write)
        self._written = True

    def beat_soon(self) -> None:
        if not self._closed:
            self._chores.spawn(self.beat())

    async def close(self) -> None:
        self._closed = True
        await self._chores.cancel()

        async def leave(change: Change) -> None:
            change.execute("DELETE FROM writers WHERE id = ?", self._journal.writer_id)

        if self._written:
            with suppress(ProxyError):
                await self._log.ledger.transact(leave)

    async def _sweep(self) -> None:
        if not self._log.ledger.failing:
            await close_orphans(self._log, self._journal.writer_id, set(self._journal.open_calls))
