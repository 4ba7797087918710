"""What people did about the system: oversight, disclosures, incidents and corrections."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.masking import mask_start
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.store import index
from mcp_audit_proxy.times import iso_time

TYPES = ("oversight", "disclosure", "incident", "incident_report", "rectification")
ACTIONS = ("approve", "refuse", "override", "stop", "review")
DEADLINE_DAYS = {"serious": 15, "death": 10, "widespread": 2, "minor": None}
"""From becoming aware of an incident to reporting it, under Article 73 of the EU AI Act."""
MAX_TEXT_LENGTH = 10_000
_MAX_AGE_SECONDS = 3653 * 86_400

_EVENTS = f"""
    SELECT idx, leaf, {scan.SMALL_SEALED} FROM entries e JOIN records USING (idx)
    WHERE +e.idx >= ? AND e.call IS NULL AND e.kind = 'event'
"""


@dataclass(frozen=True)
class Happening:
    """An event as it is told."""

    type: str
    text: str
    action: str | None = None
    severity: str | None = None
    aware_us: int | None = None
    about: str | None = None
    """A call's id; for a report, the incident's."""
    session: str | None = None
    person: str | None = None


@dataclass
class Event:
    id: str
    time: str
    index: int
    namespace: str | None
    type: str
    action: str | None
    severity: str | None
    about: str | None
    deadline: str | None
    text: str | None = None
    session: str | None = None
    person: str | None = None
    by: str | None = None
    state: str | None = None
    """For an incident with a deadline: open, overdue, reported or reported late."""
    reported: str | None = None

    @property
    def label(self) -> str:
        return ": ".join(filter(None, (self.type, self.action, self.severity)))


async def record_event(log: Log, namespace: Namespace, told: Happening, who: Mapping[str, Any]) -> dict[str, Any]:
    """Return its id and its deadline, if it has one. Raises ProxyError."""
    await _check(log, namespace, told)
    fields: dict[str, Any] = {
        "event": os.urandom(8).hex(),
        "type": told.type,
        "action": told.action,
        "about": told.about,
    }
    if told.type == "incident":
        severity, aware_us = told.severity or "serious", told.aware_us or time.time_ns() // 1000
        days = DEADLINE_DAYS[severity]
        fields |= {"severity": severity, "aware": aware_us, "deadline": days and aware_us + days * 86_400_000_000}
    leaf = members({name: value for name, value in fields.items() if value is not None})
    frame = orjson.dumps({"text": told.text, "person": told.person})
    await log.ledger.append(Record(namespace, "event", leaf, members({"session": told.session, **who}), frame))
    return {"event_id": fields["event"], "deadline": iso_time(fields["deadline"]) if fields.get("deadline") else None}


async def _check(log: Log, namespace: Namespace, told: Happening) -> None:
    if told.type not in TYPES:
        raise ProxyError(f"the type of an event is one of {', '.join(TYPES)}")
    if not told.text.strip() or len(told.text) > MAX_TEXT_LENGTH:
        raise ProxyError(f"say what happened, in up to {MAX_TEXT_LENGTH} characters")
    if told.action not in (ACTIONS if told.type == "oversight" else (None,)):
        raise ProxyError(f"oversight, and nothing else, has an action: {', '.join(ACTIONS)}")
    if (told.severity or told.aware_us is not None) and (
        told.type != "incident" or told.severity not in (None, *DEADLINE_DAYS)
    ):
        raise ProxyError(f"only an incident has a time of awareness and a severity: {', '.join(DEADLINE_DAYS)}")
    if told.aware_us is not None and not -60 < time.time() - told.aware_us / 1e6 < _MAX_AGE_SECONDS:
        raise ProxyError("the time of awareness must be within the last ten years")
    if told.type == "incident_report":
        if not any(one.id == told.about and one.type == "incident" for one in await list_events(log, namespace)):
            raise ProxyError("a report is about an incident of the same namespace, by its id")
    elif told.about or told.type == "rectification":
        await index.catch_up(log.database)
        if not await log.database.fetch(
            "SELECT 1 FROM entries WHERE call = ? AND ns || '' = ?", told.about, namespace.id
        ):
            raise ProxyError("it must be about a call of the same namespace, by its whole id")


async def list_events(log: Log, only: Namespace | None) -> list[Event]:
    await index.catch_up(log.database)
    events: dict[str, Event] = {}
    query, params = (f"{_EVENTS} AND e.ns = ?", [only.id]) if only else (_EVENTS, [])
    async for page in scan.pages(log.database, query, 0, *params):
        async for rows in scan.with_payloads(log.database, page):
            for idx, text, sealed, _ in rows:
                event = await _read(log, scan.read_leaf(idx, text), sealed)
                events[event.id] = event
                incident = events.get(event.about or "")
                if event.type == "incident_report" and incident and not incident.reported:
                    incident.reported = event.time
    now = iso_time(time.time_ns() // 1000)
    for event in events.values():
        if event.deadline:
            late = (event.reported or now) > event.deadline
            event.state = ("reported late" if late else "reported") if event.reported else "overdue" if late else "open"
    return list(events.values())


async def _read(log: Log, leaf: Mapping[str, Any], sealed: object) -> Event:
    event = Event(
        *(leaf["event"], iso_time(leaf["time"]), leaf["index"], await log.namespaces.name_of(leaf["ns"]), leaf["type"]),
        *(leaf.get("action"), leaf.get("severity"), leaf.get("about")),
        iso_time(leaf["deadline"]) if "deadline" in leaf else None,
    )
    if payload := await log.open(leaf, sealed):
        context, said = payload.context, orjson.loads(payload.frame)
        event.text, event.person, event.session = (
            mask_start(said["text"], 2 * MAX_TEXT_LENGTH),
            said["person"],
            context["session"],
        )
        event.by = context.get("actor") or context.get("principal")
    return event
