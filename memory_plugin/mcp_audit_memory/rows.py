"""Memories as rows. Each change is made together with its record."""

import asyncio
import math
import os
import struct
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from mcp_audit_memory.arguments import iso
from mcp_audit_memory.feed import record_change
from mcp_audit_memory.pins import Pin
from mcp_audit_memory.tables import MEMORY_COLUMNS, row_hash
from mcp_audit_memory.words import terms
from mcp_audit_proxy.plugin import Context, Namespace, Reader, Transaction

TYPES = ("fact", "preference", "decision", "procedure", "event")
TERM = struct.Struct(">qI")
"""A term's hash and its count, as packed in the `terms` column."""
DECAY_PER_DAY = 0.02
DAY_US = 86_400e6

# Finding the terms of a longer text would hold up other calls, so a thread does it.
_LONG_TEXT = 2000
_MAX_HISTORY = 200


class Content(msgspec.Struct, omit_defaults=True):
    text: str
    topic: str = "general"
    importance: float = 0.5
    session_id: str | None = None
    agent_id: str | None = None
    subject: str | None = None
    observed_us: int | None = None
    authority: float = 1.0
    derived_from: list[str] = []
    metadata: dict[str, Any] = {}
    pin: Pin | None = None
    fact: dict[str, Any] | None = None
    """The predicate and value, if this row stands for a current fact."""


_decode = msgspec.json.Decoder(Content).decode


def open_content(namespace: Namespace, memory_id: str, sealed: bytes) -> Content:
    return _decode(namespace.unseal(sealed, memory_id.encode()))


@dataclass
class Memory:
    seq: int
    id: str
    type: str
    created_us: int
    accesses: int
    packed_terms: bytes
    content: Content

    @property
    def decay(self) -> float:
        """1 when new, falling with age, and more slowly for a memory that is often recalled."""
        observed_us = self.created_us if self.content.observed_us is None else self.content.observed_us
        days = max(0.0, time.time() * 1e6 - observed_us) / DAY_US
        return math.exp(-DECAY_PER_DAY * days / (1 + math.log1p(self.accesses)))

    def describe(self) -> dict[str, Any]:
        content = self.content
        optional = {
            "subject": content.subject,
            "observed_at": None if content.observed_us is None else iso(content.observed_us),
            **{name: getattr(content, name) for name in ("session_id", "agent_id", "derived_from", "metadata", "fact")},
            "pin": msgspec.to_builtins(content.pin),
        }
        return {
            "id": self.id,
            "text": content.text,
            "topic": content.topic,
            "importance": content.importance,
            "type": self.type,
            "created_at": iso(self.created_us),
            "access_count": self.accesses,
            "decay_score": round(self.decay, 4),
            "authority": content.authority,
            **{name: value for name, value in optional.items() if value},
        }


def term_hash(namespace: Namespace, term: str) -> int:
    return int.from_bytes(namespace.mac(b"memory term\0" + term.encode())[:8], signed=True)


def new_id() -> str:
    return os.urandom(16).hex()


class Draft:
    """A memory that is ready to be added, so that little is left to do under the write lock."""

    def __init__(self, namespace: Namespace, language: str, memory_id: str, kind: str, content: Content) -> None:
        self._namespace = namespace
        self.id = memory_id
        self._kind = kind
        self._change = "fact_current" if content.fact else "stored"
        labels = [content.topic * (content.topic != "general"), (content.subject or "") * (not content.fact)]
        counts = terms("\n".join([content.text, *labels]), language)
        self._length = counts.total()
        self._packed = b"".join(TERM.pack(term_hash(namespace, term), count) for term, count in counts.items())
        self._plain = msgspec.json.encode(content)
        self._sealed = namespace.seal(self._plain, memory_id.encode())

    @classmethod
    async def of(cls, namespace: Namespace, language: str, memory_id: str, kind: str, content: Content) -> "Draft":
        if len(content.text) < _LONG_TEXT:
            return cls(namespace, language, memory_id, kind, content)
        return await asyncio.to_thread(cls, namespace, language, memory_id, kind, content)

    def add(
        self, transaction: Transaction, idempotency: str | None = None, created_us: int | None = None, accesses: int = 0
    ) -> None:
        seq, ns = transaction.next_index, self._namespace.id
        created_us = time.time_ns() // 1000 if created_us is None else created_us
        row = (seq, self.id, ns, idempotency, self._kind, created_us, self._length, self._packed, self._sealed)
        transaction.insert(f"memories ({MEMORY_COLUMNS}, accesses)", [(*row, accesses)])
        fields = {"row": row_hash(row), **({"accesses": accesses} if accesses else {})}
        record_change(transaction, ns, "store", self._change, (self.id, seq), fields, self._plain)


def remove(transaction: Transaction, namespace: Namespace, memories: Sequence[Memory], why: str = "deleted") -> None:
    if seqs := [memory.seq for memory in memories]:
        transaction.execute("DELETE FROM memory_jobs WHERE id {one_of}", [memory.id for memory in memories])
        transaction.execute("DELETE FROM memory_vectors WHERE memory {one_of}", seqs)
        transaction.execute("DELETE FROM memories WHERE seq {one_of}", seqs)
    for memory in memories:
        change = "fact_retired" if memory.content.fact else why
        record_change(transaction, namespace.id, "delete", change, (memory.id, memory.seq), {})


async def superseded_by(context: Context, memory_id: str) -> list[dict[str, Any]]:
    """What a memory took the place of, and so on back. The log has their text, until it is erased."""
    query = "SELECT id, change, target, at FROM memory_changes WHERE id {one_of} AND ns || '' = ? ORDER BY +seq DESC"
    found: dict[str, dict[str, Any]] = {}
    ids = [memory_id]
    while ids and len(found) < _MAX_HISTORY:
        changes, ids = await context.fetch(query, ids, context.namespace.id), []
        for item, change, target, at in changes:
            wanted = change == ("stored" if item == memory_id else "superseded")
            if wanted and item not in found and (plain := await context.recorded(target)):
                content = _decode(plain)
                found[item] = {"id": item, "text": content.text, "topic": content.topic, "superseded_at": iso(at)}
                ids += content.derived_from
    return [one for item, one in found.items() if item != memory_id]


async def touch(context: Context, memories: Sequence[Memory]) -> None:
    """Count a recall of each memory, which slows its decay, and record which were recalled."""
    ids = [memory.id for memory in memories]

    async def change(transaction: Transaction) -> None:
        transaction.execute("UPDATE memories SET accesses = accesses + 1 WHERE id {one_of}", ids)
        transaction.record("recall", {"memories": ids})

    await context.transact(change)
    for memory in memories:
        memory.accesses += 1


async def note_reading(context: Context, what: str) -> None:
    """An agent's reading is on record as its call. This puts an operator's there, before anything is shown."""

    async def change(transaction: Transaction) -> None:
        transaction.record("read", {"what": what})

    if context.operator:
        await context.transact(change)


async def page(reader: Reader, namespace: Namespace, clause: str, *params: Any) -> list[Memory]:
    return await _select(reader, namespace, f"ns = ? {clause}", namespace.id, *params)


async def by_key(reader: Reader, namespace: Namespace, column: str, keys: Collection[Any]) -> list[Memory]:
    """The namespace's memories with these values of `id` or `seq`."""
    # The namespace is no use for finding them, and `||` keeps a database from trying.
    return await _select(reader, namespace, f"{column} {{one_of}} AND ns || '' = ?", list(keys), namespace.id)


async def _select(reader: Reader, namespace: Namespace, condition: str, *params: Any) -> list[Memory]:
    query = f"SELECT seq, id, type, created, accesses, terms, sealed FROM memories WHERE {condition}"
    return [
        Memory(seq, memory_id, kind, created_us, accesses, packed, open_content(namespace, memory_id, sealed))
        for seq, memory_id, kind, created_us, accesses, packed, sealed in await reader.fetch(query, *params)
    ]


async def count_by_type(context: Context) -> dict[str, int]:
    query = "SELECT type, count(*) FROM memories WHERE ns = ? GROUP BY type"
    return dict(await context.fetch(query, context.namespace.id))
