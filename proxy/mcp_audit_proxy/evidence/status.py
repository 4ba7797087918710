"""The state of a store at a glance. Only the head is checked; `verify` checks the rest."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mcp_audit_proxy.access.tokens import list_tokens
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import indexed_size
from mcp_audit_proxy.evidence.events import list_events
from mcp_audit_proxy.evidence.holds import list_holds
from mcp_audit_proxy.gateway.orphans import living_writers
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.log import Log


@dataclass(frozen=True)
class Status:
    origin: str
    key: str
    records: int
    outside_records: int | None
    """How many records the checkpoint outside the database covers."""
    namespaces: int
    tokens: dict[str, int]
    free_bytes: int | None
    proxies: list[dict[str, Any]]
    anchors: list["AnchorLag"]
    holds: int
    incidents: dict[str, int]
    retention_trouble: str | None
    awaits_recovery: bool


@dataclass(frozen=True)
class AnchorLag:
    to: str
    records_behind: int
    seconds_ago: int | None
    trouble: str | None


async def anchor_lags(log: Log, size: int, troubles: Mapping[str, str], expected: Iterable[str]) -> list[AnchorLag]:
    """Of the anchors that are expected, that a running proxy has trouble with, or that have been used of late."""
    query = """SELECT {leaf} ->> 'to' FROM entries e JOIN records USING (idx) WHERE e.call IS NULL AND e.kind = 'anchor'
               AND e.ns = '' ORDER BY e.kind DESC, e.ns DESC, e.idx DESC LIMIT 500"""
    lags = []
    for name in sorted(
        {*expected, *(name for name in troubles if ":" in name), *(n for (n,) in await log.database.fetch(query))}
    ):
        last = await scan.newest_leaf(log, "anchor", "to", name)
        ago = max(0, int(time.time() - last["time"] / 1e6)) if last else None
        lags.append(AnchorLag(name, size - (last["size"] if last else 0), ago, troubles.get(name)))
    return lags


async def calls_by_outcome(log: Log) -> dict[str, int]:
    query = "SELECT outcome, count(*) FROM calls WHERE +idx < ? GROUP BY outcome"
    return dict(await log.database.fetch(query, await indexed_size(log)))


async def status(log: Log, anchors: Iterable[str] = ()) -> Status:
    """Raises Tampered if the stored head is forged or rolled back."""
    outside = log.outside.peek()
    checkpoint = await proofs.sound_checkpoint(log.database, log.keys, log.outside)
    living = await living_writers(log.database, log.namespaces.system)
    [(namespaces,)] = await log.database.fetch("SELECT count(*) FROM namespaces WHERE id <> ''")
    troubles = {name: why for said in living.values() for name, why in said.get("troubles", {}).items()}
    return Status(
        origin=checkpoint.key.origin,
        key=str(checkpoint.key),
        records=checkpoint.size,
        outside_records=outside.size if outside else None,
        namespaces=namespaces,
        tokens=dict(Counter(token.state for token in await list_tokens(log))),
        free_bytes=log.database.free_bytes(),
        proxies=[{"writer": writer, **said} for writer, said in living.items()],
        anchors=await anchor_lags(log, checkpoint.size, troubles, anchors),
        holds=len(await list_holds(log)),
        incidents=dict(Counter(event.state for event in await list_events(log, None) if event.state)),
        retention_trouble=troubles.get("retention"),
        awaits_recovery=await log.awaits_recovery(),
    )
