"""Memories as rows. Text is encrypted and terms are keyed hashes, so the database alone shows no content.

Each change is made together with a record, whose leaf holds a hash of the row.
"""

import os
import struct
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec

from mcp_audit_memory.words import terms
from mcp_audit_proxy.plugin import Context, Migrations, Namespace, Transaction

MIGRATIONS: Migrations = (
    (
        """CREATE TABLE memories (
            seq {row_key}, id TEXT NOT NULL UNIQUE, ns TEXT NOT NULL, idempotency TEXT, type TEXT NOT NULL,
            created BIGINT NOT NULL, length BIGINT NOT NULL, accesses BIGINT NOT NULL,
            terms {blob} NOT NULL, sealed {blob} NOT NULL
        )""",
        "CREATE INDEX memories_ns ON memories (ns, seq, length, type)",
        "CREATE UNIQUE INDEX memories_idempotency ON memories (ns, idempotency) WHERE idempotency IS NOT NULL",
        """CREATE TABLE memory_terms (
            term BIGINT, memory BIGINT, count BIGINT NOT NULL, length BIGINT NOT NULL, PRIMARY KEY (term, memory)
        ) {clustered}""",
    ),
)

FIXED_COLUMNS = "seq, id, ns, idempotency, type, created, length, terms, sealed"
TERM = struct.Struct(">qI")
"""A term's hash and its count, as packed in the `terms` column."""


class Content(msgspec.Struct, omit_defaults=True):
    text: str
    topic: str = "general"
    importance: float = 0.5
    session_id: str | None = None
    agent_id: str | None = None


@dataclass
class Memory:
    seq: int
    id: str
    type: str
    created_us: int
    accesses: int
    terms: frozenset[int]
    content: Content


def row_hash(fixed_columns: Sequence[Any]) -> str:
    return sha256(msgspec.json.encode([c.hex() if isinstance(c, bytes) else c for c in fixed_columns])).hexdigest()


def term_hash(namespace: Namespace, term: str) -> int:
    return int.from_bytes(namespace.mac(b"memory term\0" + term.encode())[:8], signed=True)


def count_terms(namespace: Namespace, content: Content) -> dict[int, int]:
    counts = Counter(terms(content.text) + (terms(content.topic) if content.topic != "general" else []))
    return {term_hash(namespace, term): count for term, count in counts.items()}


async def add(context: Context, content: Content, counts: dict[int, int], key: str | None) -> tuple[str, bool]:
    """Return the memory's id, and whether it is new: False if this idempotency key had been used."""
    namespace, memory_id, length = context.namespace, os.urandom(16).hex(), sum(counts.values())
    idempotency = namespace.mac(b"memory key\0" + key.encode()).hex() if key else None
    plain = msgspec.json.encode(content)
    sealed = namespace.seal(plain, memory_id.encode())
    packed = b"".join(TERM.pack(*item) for item in counts.items())

    async def change(transaction: Transaction) -> tuple[str, bool]:
        [(seq, earlier)] = await transaction.fetch(
            """SELECT (SELECT COALESCE(max(seq), 0) + 1 FROM memories),
                      (SELECT id FROM memories WHERE ns = ? AND idempotency = ?)""",
            namespace.id,
            idempotency,
        )
        if earlier:
            return earlier, False
        row = (seq, memory_id, namespace.id, idempotency, "fact", time.time_ns() // 1000, length, packed, sealed)
        transaction.execute(f"INSERT INTO memories ({FIXED_COLUMNS}, accesses) VALUES ({'?, ' * len(row)}0)", *row)
        transaction.insert("memory_terms", [(term, seq, count, length) for term, count in counts.items()])
        transaction.record("store", {"memory": memory_id, "row": row_hash(row)}, plain)
        return memory_id, True

    return await context.transact(change)


async def remove(context: Context, memory_id: str) -> bool:
    async def change(transaction: Transaction) -> bool:
        query = "SELECT seq, terms FROM memories WHERE id = ? AND ns = ?"
        for seq, packed in await transaction.fetch(query, memory_id, context.namespace.id):
            hashes = [term for term, _ in TERM.iter_unpack(packed)]
            transaction.execute("DELETE FROM memory_terms WHERE memory = ? AND term {one_of}", seq, hashes)
            transaction.execute("DELETE FROM memories WHERE seq = ?", seq)
            transaction.record("delete", {"memory": memory_id})
            return True
        return False

    return await context.transact(change)


async def touch(context: Context, memories: Sequence[Memory]) -> None:
    """Count a recall of each memory, which slows its decay, and record which were recalled."""
    ids = [memory.id for memory in memories]

    async def change(transaction: Transaction) -> None:
        transaction.execute("UPDATE memories SET accesses = accesses + 1 WHERE id {one_of}", ids)
        transaction.record("recall", {"memories": ids})

    await context.transact(change)
    for memory in memories:
        memory.accesses += 1


async def select(context: Context, clause: str, *params: Any) -> list[Memory]:
    namespace = context.namespace
    query = f"SELECT seq, id, type, created, accesses, terms, sealed FROM memories WHERE ns = ? {clause}"
    return [
        Memory(
            seq,
            memory_id,
            kind,
            created_us,
            accesses,
            terms=frozenset(term for term, _ in TERM.iter_unpack(packed)),
            content=msgspec.json.decode(namespace.unseal(sealed, memory_id.encode()), type=Content),
        )
        for seq, memory_id, kind, created_us, accesses, packed, sealed in await context.fetch(
            query, namespace.id, *params
        )
    ]


async def count_by_type(context: Context) -> dict[str, int]:
    return dict(
        await context.fetch("SELECT type, count(*) FROM memories WHERE ns = ? GROUP BY type", context.namespace.id)
    )
