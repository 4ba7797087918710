"""Writes the records of calls. Each method returns only when its record is on disk.

No text that a caller chose goes into a leaf, because leaves can never be erased.
"""

import asyncio
import os
import random
import time
from collections.abc import Mapping
from typing import Any

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.ledger.writer import Ledger
from mcp_audit_proxy.protocol import methods
from mcp_audit_proxy.protocol.frames import NOT_RECORDED, RESULT_WITHHELD, Frame, Refusal
from mcp_audit_proxy.protocol.splice import Edits

# Hashing and encrypting more than this would hold up other calls, so a thread does it.
_LARGE_BYTES = 256 << 10
_MAX_NAME_LENGTH = 1024


class Call:
    """What every record of one call repeats."""

    __slots__ = ("context", "fields", "id", "namespace", "outcome", "started_ns")

    def __init__(self, call_id: str, namespace: Namespace, fields: bytes, context: bytes) -> None:
        self.id = call_id
        self.namespace = namespace
        self.fields = fields
        self.context = context
        self.started_ns = time.monotonic_ns()
        self.outcome = "pending"


class Journal:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.writer_id = os.urandom(8).hex()
        self.open_calls: dict[str, Call] = {}

    def new_call(
        self,
        caller: Caller,
        upstream: str,
        frame: Frame | None,
        tool: str | None = None,
        *,
        listed: bool = False,
    ) -> Call:
        # Ids begin with the time so that their index grows at one end. They are names, not secrets.
        call_id = f"{time.time_ns() // 1_000_000:012x}{random.getrandbits(48):012x}"
        fields, context = self._describe(caller, upstream, frame, call_id, tool, listed)
        return Call(call_id, caller.identity.namespace, fields, context)

    async def request(self, call: Call, frame: Frame, edits: Edits, parent: str | None) -> None:
        """Raises Refusal, and then the call must not be forwarded."""
        fields = b'%b,"size":%d' % (call.fields, len(frame.raw))
        if parent:
            fields += members({"parent": parent})
        self.open_calls[call.id] = call
        try:
            self._ledger.check_room()
            await self._write(
                call.namespace, "request", fields, call.context + members({"edits": edits}), frame.raw
            )
        except ProxyError:
            self.open_calls.pop(call.id, None)
            raise Refusal(
                NOT_RECORDED, "the call was not run, because it could not be recorded", 503
            ) from None

    async def result(self, call: Call, outcome: str, raw: bytes, notes: Mapping[str, Any]) -> None:
        """Raises Refusal, and then the result must not be released. It is recorded when that is possible again."""
        if outcome != "unknown" or call.outcome == "pending":
            call.outcome = outcome
        duration_us = (time.monotonic_ns() - call.started_ns) // 1000
        fields = b'%b,"outcome":"%b","duration":%d,"size":%d' % (
            call.fields,
            outcome.encode(),
            duration_us,
            len(raw),
        )
        context = call.context + members(notes)
        try:
            await self._write(call.namespace, "result", fields, context, raw)
        except ProxyError:
            self._ledger.owe(Record(call.namespace, "result", fields + b',"withheld":true', context, raw))
            reason = "the tool may have run, but its result could not be recorded and is withheld"
            raise Refusal(RESULT_WITHHELD, reason, 200) from None
        finally:
            self.open_calls.pop(call.id, None)

    async def refusal(self, call: Call, refusal: Refusal, raw: bytes, size: int) -> bool:
        """Return whether the refusal could be recorded. The frame is refused either way."""
        fields = call.fields + members(
            {"outcome": "denied", "code": refusal.code, "duration": 0, "size": size}
        )
        try:
            self._ledger.check_room()
            await self._write(
                call.namespace, "refusal", fields, call.context + members({"reason": str(refusal)}), raw
            )
        except ProxyError:
            return False
        return True

    async def message(
        self, caller: Caller, upstream: str, call: Call | None, sender: str, raw: bytes, frame: Frame | None
    ) -> None:
        """Record what is neither a call's request nor its result. Raises Refusal, and then it must not go on."""
        fields, context = self._describe(caller, upstream, frame, call.id if call else None, None, False)
        fields += members({"from": sender, "size": len(raw)})
        try:
            if call is None and sender == "client":
                self._ledger.check_room()
            await self._write(caller.identity.namespace, "message", fields, context, raw)
        except ProxyError:
            raise Refusal(
                NOT_RECORDED, "the message was not relayed, because it could not be recorded", 503
            ) from None

    def _describe(
        self,
        caller: Caller,
        upstream: str,
        frame: Frame | None,
        call_id: str | None,
        tool: str | None,
        listed: bool,
    ) -> tuple[bytes, bytes]:
        identity = caller.identity
        blind = identity.namespace.blind
        leaf = {"call": call_id} if call_id else {}
        leaf["writer"] = self.writer_id
        leaf["upstream"] = upstream
        context: dict[str, Any] = {"principal": identity.principal, "client": caller.client}
        if frame is not None:
            if (method := frame.method) is not None:
                leaf["method"] = method if method in methods.STANDARD else blind(method)
                context["method"] = method[:_MAX_NAME_LENGTH]
            if type(trace := frame.meta.get("traceparent") or caller.headers.get("traceparent")) is str:
                context["trace"] = trace[3:35]
        if tool is not None:
            leaf["tool"] = tool if listed else blind(tool)
            context["tool"] = tool[:_MAX_NAME_LENGTH]
        if caller.label is not None:
            leaf["session"] = blind(caller.label)
            context["session"] = caller.label
        return members(leaf) + identity.fields, members(context)

    async def _write(
        self, namespace: Namespace, kind: str, fields: bytes, context: bytes, raw: bytes
    ) -> None:
        if len(raw) < _LARGE_BYTES:
            record = Record(namespace, kind, fields, context, raw)
        else:
            record = await asyncio.to_thread(Record, namespace, kind, fields, context, raw)
        await self._ledger.append(record)
