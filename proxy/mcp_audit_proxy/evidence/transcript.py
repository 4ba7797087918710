"""All the records of one call, each proven against the signed checkpoint before it is shown."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.calls import CallSummary, call_at
from mcp_audit_proxy.evidence.chain import proven_cover
from mcp_audit_proxy.evidence.masking import BEYOND, mask
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.checkpoint import Checkpoint
from mcp_audit_proxy.ledger.coverage import UNCOVERED
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Payload, Record, erased_by, members
from mcp_audit_proxy.protocol import frames, splice


@dataclass(frozen=True)
class ShownRecord:
    leaf: dict[str, Any]
    context: str
    """JSON text, as is `frame` unless it was malformed."""
    frame: str
    erased_by: int | None
    is_cut: bool

    @property
    def notes(self) -> Mapping[str, Any]:
        """The context, read; nothing if it was cut."""
        with suppress(ValueError):
            return frames.fields(frames.load(self.context.encode()))
        return {}

    @property
    def edits(self) -> str | None:
        return splice.member(self.context.encode(), "edits").decode() if "edits" in self.notes else None

    @property
    def pretty_frame(self) -> str:
        with suppress(msgspec.DecodeError, RecursionError):
            # Deep nesting would multiply its size.
            if len(pretty := msgspec.json.format(self.frame)) < 6 * len(self.frame) + 1000:
                return pretty
        return self.frame


class ProvenRecord(NamedTuple):
    leaf: dict[str, Any]
    payload: Payload | None
    erased_by: int | None


@dataclass(frozen=True)
class Transcript:
    call: CallSummary
    records: list[ShownRecord]
    checkpoint: Checkpoint


async def find_call(log: Log, prefix: str) -> str:
    """Return the one call id that begins with `prefix`."""
    prefix = prefix.strip().lower()
    query = "SELECT DISTINCT call FROM entries WHERE call >= ? AND call < ? ORDER BY call LIMIT 2"
    found = await log.database.fetch(query, prefix, prefix + "g") if re.fullmatch("[0-9a-f]+", prefix) else []
    if len(found) != 1:
        problem = "more than one call's id begins like that" if found else "no call has that id"
        raise ProxyError(problem, "`mcp-audit-proxy log` lists the ids")
    return str(found[0][0])


async def first_index(log: Log, call_id: str) -> int | None:
    """That of the first record of the call which has exactly this id."""
    [(idx,)] = await log.database.fetch("SELECT min(+idx) FROM entries WHERE call = ?", call_id)
    return None if idx is None else int(idx)


async def proven_records(log: Log, call_id: str) -> tuple[list[ProvenRecord], Checkpoint]:
    records = []
    async with log.database.snapshot() as reader:
        checkpoint = await proofs.stored_checkpoint(reader, log.keys)
        query = "SELECT idx, leaf, sealed FROM entries e JOIN records USING (idx) WHERE e.call = ? ORDER BY +idx"
        for idx, text, sealed in await reader.fetch(query, call_id):
            leaf, erasure = scan.read_leaf(idx, text), erased_by(sealed)
            await proofs.require_included(reader, checkpoint, idx, text)
            if leaf.get("call") != call_id:
                raise Tampered("the query index puts it in the wrong call", idx)
            if erasure not in (None, leaf.get("erased")) and idx not in await proven_cover(
                reader, checkpoint, erasure or 0
            ):
                raise Tampered(UNCOVERED, idx)
            records.append(ProvenRecord(leaf, await log.open(leaf, sealed), erasure))
    return records, checkpoint


async def transcript(
    log: Log, call_id: str, reveal_to: Mapping[str, Any] | None, max_length: int = 1 << 62
) -> Transcript:
    """Credentials are masked unless `reveal_to` says who is looking, which is recorded before they are returned.

    Each context and frame is cut at about `max_length` bytes.
    """

    def shown(part: bytes) -> str:
        text = part[: max_length + BEYOND].decode(errors="replace")
        text = mask(text) if reveal_to is None else text
        return text[:max_length] if len(part) > max_length else text

    proven, checkpoint = await proven_records(log, call_id)
    records = []
    for leaf, payload, erasure in proven:
        context, frame = map(shown, payload or (b"{}", b""))
        records.append(ShownRecord(leaf, context, frame, erasure, bool(payload and len(payload.frame) > max_length)))
    if not records or not (call := await call_at(log, records[0].leaf["index"])):
        raise ProxyError("no call has that id")
    outcomes = [record.leaf["outcome"] for record in records if "outcome" in record.leaf]
    known = [outcome for outcome in outcomes if outcome != "unknown"]
    call = replace(call, outcome=(known or outcomes or ["pending"])[-1])
    if reveal_to is not None and call.namespace is not None:
        namespace = await log.namespaces.get(records[0].leaf["ns"])
        await log.ledger.append(Record(namespace, "reveal", members({"of": call_id}), members(reveal_to)))
    return Transcript(call, records, checkpoint)
