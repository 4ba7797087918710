"""Writes the records of calls. Each method returns only when its record is on disk.

No text that a caller chose goes into a leaf, because leaves can never be erased.
"""

import asyncio
import functools
import os
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Struct

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.meter import OTHER, Labels, Meter, Series
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.group import InDoubt
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.ledger.writer import Ledger
from mcp_audit_proxy.protocol import methods
from mcp_audit_proxy.protocol.frames import FORBIDDEN, NOT_RECORDED, RESULT_WITHHELD, Frame, Refusal
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Upstream

# Hashing and encrypting more than this would hold up other calls, so a thread does it.
_LARGE_BYTES = 256 << 10
_HUGE_BYTES = 1 << 20
_MAX_PAUSE_SECONDS = 0.5
_MAX_NAME_LENGTH = 1024
_NOT_RUN = "the call was not run, because it could not be recorded"


OnEnd = Callable[[str, int | None], None]
"""Is told a call's outcome, and its JSON-RPC error if it has one."""


class Call(Struct, eq=False):
    """What every record of one call repeats."""

    id: str
    namespace: Namespace
    fields: bytes
    context: bytes
    started_ns: int
    hides_frames: bool
    """Whether only a digest of each frame is kept."""
    outcome: str = "pending"
    series: Series | None = None
    """Where it is yet to be counted."""
    on_end: OnEnd | None = None
    requested: asyncio.Task[None] | None = None
    """For a large request, whose record a cancellation's would otherwise overtake."""

    def count(self, outcome: str, code: int | None) -> None:
        if series := self.series:
            self.series = None
            series.outcomes[outcome] += 1
            if outcome != "denied":
                series.durations.add((time.monotonic_ns() - self.started_ns) / 1e9)
            if self.on_end:
                self.on_end(outcome, code)


class _Description(NamedTuple):
    fields: bytes
    """A leaf's."""
    context: bytes
    labels: Labels
    series: Series


class Journal:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.writer_id = os.urandom(8).hex()
        self.open_calls: dict[str, Call] = {}
        self.meter = Meter()
        self._huge_turn, self._huge_again_at, self._has_small = asyncio.Lock(), 0.0, False
        self._large: set[asyncio.Task[None]] = set()
        self.on_call: Callable[[Call, Labels, Caller, Frame | None], OnEnd | None] | None = None
        self._describe_again = functools.lru_cache(maxsize=4096)(self._describe_anew)

    def new_call(
        self, caller: Caller, upstream: Upstream, frame: Frame | None, tool: str | None = None, *, listed: bool = False
    ) -> Call:
        # Ids begin with the time so that their index grows at one end. They are names, not secrets.
        call_id = (time.time_ns() // 1_000_000 << 48 | random.getrandbits(48)).to_bytes(12).hex()
        fields, context, labels, series = self._describe(caller, upstream.name, frame, tool, listed)
        hides = upstream.hides_some_frames and upstream.hides_frames_of(frame.method if frame else None, tool)
        call = Call(
            call_id,
            caller.identity.namespace,
            b',"call":"%b"%b' % (call_id.encode(), fields),
            context,
            time.monotonic_ns(),
            hides,
            "pending",
            series,
        )
        if self.on_call:
            call.on_end = self.on_call(call, labels, caller, frame)
        return call

    async def request(self, call: Call, frame: Frame, edits: Edits, parent: str | None) -> None:
        """Raises Refusal, and then the call must not be forwarded."""
        fields = b'%b,"size":%d' % (call.fields, len(frame.raw))
        if parent:
            fields += members({"parent": parent})
        # Edits can hold a `requestState`, and that can hold anything.
        context, raw = (
            _hidden(call.context, frame.raw)
            if call.hides_frames
            else (call.context + members({"edits": edits}), frame.raw)
        )
        self.open_calls[call.id] = call
        try:
            self._ledger.check_room()
            await self._write(call.namespace, "request", fields, context, raw, call)
        except ProxyError as error:
            self.open_calls.pop(call.id, None)
            self.meter.unrecorded["request"] += 1
            call.count("error", NOT_RECORDED)
            if isinstance(error, InDoubt):
                ending = call.fields + members({"outcome": "error", "duration": 0, "size": 0})
                closing = Record(call.namespace, "result", ending, call.context + members({"reason": _NOT_RUN}))
                error.when_known(lambda landed: self._ledger.owe(closing) if landed else None)
            raise Refusal(NOT_RECORDED, _NOT_RUN, 503) from None
        if parent and (erasure := self._ledger.fences.calls.get(parent)):
            self._ledger.fences.calls[call.id] = erasure
        if call.namespace.id in self._ledger.fences.namespaces:
            await self.result(call, "error", b"", {})
            raise Refusal(FORBIDDEN, "this namespace has been erased, and the call was not run; connect again", 403)

    async def result(
        self,
        call: Call,
        outcome: str,
        raw: bytes,
        notes: Mapping[str, Any],
        task: str | None = None,
        code: int | None = None,
    ) -> None:
        """Raises Refusal, and then the result must not be released. It is recorded when that is possible again."""
        if outcome != "unknown" or call.outcome == "pending":
            call.outcome = outcome
        duration_us = (time.monotonic_ns() - call.started_ns) // 1000
        fields = b'%b,"outcome":"%b","duration":%d,"size":%d' % (call.fields, outcome.encode(), duration_us, len(raw))
        if task:
            fields += members({"task": task})
        context = call.context + members(notes)
        if call.hides_frames:
            context, raw = _hidden(context, raw)
        try:
            if call.requested:
                await asyncio.wait([call.requested])
            await self._write(call.namespace, "result", fields, context, raw)
        except ProxyError as error:

            def owe(landed: bool) -> None:
                withheld = fields + b',"withheld":true'
                self._ledger.owe(Record(call.namespace, "result", withheld, context, b"" if landed else raw))

            if isinstance(error, InDoubt):
                error.when_known(owe)
            else:
                owe(False)
            self.meter.unrecorded["result"] += 1
            code, reason = (
                RESULT_WITHHELD,
                "the tool may have run, but its result could not be recorded and is withheld",
            )
            raise Refusal(code, reason, 200) from None
        finally:
            self.open_calls.pop(call.id, None)
            call.count(outcome, code)

    async def refusal(self, call: Call, refusal: Refusal, raw: bytes, size: int) -> bool:
        """Return whether the refusal could be recorded. The frame is refused either way."""
        call.count("denied", refusal.code)
        fields = call.fields + members({"outcome": "denied", "code": refusal.code, "duration": 0, "size": size})
        context = call.context + members({"reason": str(refusal)})
        if call.hides_frames:
            context, raw = _hidden(context, raw)
        try:
            self._ledger.check_room()
            await self._write(call.namespace, "refusal", fields, context, raw)
        except ProxyError:
            return False
        return True

    async def message(
        self, caller: Caller, upstream: Upstream, call: Call | None, sender: str, raw: bytes, frame: Frame | None
    ) -> None:
        """Record what is neither a call's request nor its result. Raises Refusal, and then it must not go on."""
        fields, context, *_ = self._describe(caller, upstream.name, frame, None, False)
        fields = members({"call": call.id} if call else {}) + fields + members({"from": sender, "size": len(raw)})
        if call.hides_frames if call else upstream.hides_some_frames:
            context, raw = _hidden(context, raw)
        try:
            if call is None and sender == "client":
                self._ledger.check_room()
            await self._write(caller.identity.namespace, "message", fields, context, raw)
        except ProxyError:
            raise Refusal(NOT_RECORDED, "the message was not relayed, because it could not be recorded", 503) from None

    def _describe(
        self, caller: Caller, upstream: str, frame: Frame | None, tool: str | None, listed: bool
    ) -> _Description:
        method = frame.method if frame else None
        short = len(method or "") <= _MAX_NAME_LENGTH
        described = (self._describe_again if short else self._describe_anew)(
            caller.identity, caller.client, caller.label, upstream, method, tool, listed
        )
        if frame and type(trace := frame.meta.get("traceparent") or caller.headers.get("traceparent")) is str:
            trace_id = trace[3:35].encode(errors="replace").decode()
            return described._replace(context=described.context + members({"trace": trace_id}))
        return described

    def _describe_anew(
        self,
        identity: Identity,
        client: str | None,
        label: str | None,
        upstream: str,
        method: str | None,
        tool: str | None,
        listed: bool,
    ) -> _Description:
        blind = identity.namespace.blind
        leaf = {"writer": self.writer_id, "token": identity.token_id, "principal": blind(identity.principal)}
        leaf["upstream"], context = upstream, {"principal": identity.principal, "client": client}
        if method is not None:
            leaf["method"] = method if method in methods.STANDARD else blind(method)
            context["method"] = method[:_MAX_NAME_LENGTH]
        if tool is not None:
            leaf["tool"] = tool if listed else blind(tool)
            context["tool"] = tool
        if label is not None:
            leaf["session"] = blind(label)
            context["session"] = label
        named = "" if tool is None else tool if listed else OTHER
        labels = Labels(upstream, method if method and method in methods.STANDARD else OTHER, named)
        return _Description(members(leaf), members(context), labels, self.meter.series_of(labels))

    def _write(
        self, namespace: Namespace, kind: str, fields: bytes, context: bytes, raw: bytes, opens: Call | None = None
    ) -> Awaitable[None]:
        """The record is written even if its caller is cancelled. `opens` is the call whose request it is."""
        record = Record(namespace, kind, fields, context, raw)
        if len(raw) < _LARGE_BYTES:
            self._has_small = True
            return self._ledger.append(record)
        writing = asyncio.create_task(self._write_large(record))
        self._large.add(writing)
        writing.add_done_callback(self._large.discard)
        if opens:
            opens.requested = writing
        return asyncio.shield(writing)

    async def finish(self) -> None:
        await asyncio.gather(*self._large, return_exceptions=True)

    async def _write_large(self, record: Record) -> None:
        await asyncio.to_thread(record.seal)
        await (self._append_huge if record.size > _HUGE_BYTES else self._ledger.append)(record)

    async def _append_huge(self, record: Record) -> None:
        """One at a time, and while there are small records too, for no more than half of the writer's time."""
        async with self._huge_turn:
            await asyncio.sleep(self._huge_again_at - time.monotonic())
            began, self._has_small = time.monotonic(), False
            await self._ledger.append(record)
            took = time.monotonic() - began
            self._huge_again_at = time.monotonic() + min(took, _MAX_PAUSE_SECONDS) * self._has_small


def _hidden(context: bytes, raw: bytes) -> tuple[bytes, bytes]:
    """A payload without its frame, against which a copy of the frame can still be matched."""
    return context + members({"frame_sha256": sha256(raw).hexdigest() if raw else None}), b""
