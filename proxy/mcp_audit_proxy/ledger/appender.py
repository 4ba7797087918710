"""Moves the stored head forward. It never signs over a forgery and never covers a rollback.

Any number of processes may share a store. Each bets that the head is still where it left it;
on losing, it takes the write lock and checks the newcomers' work before building on it.
"""

import time
from collections.abc import Sequence

from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.checkpoint import Checkpoint, SigningKey
from mcp_audit_proxy.ledger.cipher import Cipher
from mcp_audit_proxy.ledger.head import Extension, Head, chains_mac
from mcp_audit_proxy.ledger.merkle import TILE, Tree
from mcp_audit_proxy.ledger.outside import CheckpointFile
from mcp_audit_proxy.ledger.record import Record
from mcp_audit_proxy.plugin import Reader
from mcp_audit_proxy.store.database import Statement, insert_rows

# Further behind than this, starting again from the stored nodes is quicker than rehashing.
_MAX_FOLLOW = 4 * TILE


class Append:
    """The statements of one commit, and the step to take once it is durable."""

    def __init__(self, head: Head, extension: Extension, system: Cipher) -> None:
        self._head = head
        self._extension = extension
        tree, note = extension.tree, extension.checkpoint.note
        self.statements = insert_rows("records", 4, extension.rows)
        self._settlement = None
        self.guard: Statement
        if head.checkpoint and not tree.nodes:
            self.guard = ("UPDATE head SET checkpoint = ? WHERE checkpoint = ?", (note, head.checkpoint.note))
            return
        # Once a tile, store what saves the next writer from reading further back than that.
        self._settlement = changed, total = head.settlement(extension)
        row = (note, tree.size, chains_mac(system, tree.size, total))
        if head.checkpoint:
            update = "UPDATE head SET checkpoint = ?, settled = ?, chains_mac = ? WHERE checkpoint = ?"
            self.guard = (update, (*row, head.checkpoint.note))
        else:
            self.guard = ("INSERT INTO head VALUES (?, ?, ?)", row)
        self.statements += insert_rows("nodes", 3, [value for node in tree.nodes for value in node])
        self.statements += insert_rows(
            "chains",
            2,
            [value for chain in changed.items() for value in chain],
            "ON CONFLICT (ns) DO UPDATE SET last = excluded.last",
        )

    def committed(self) -> None:
        self._head.advance(self._extension)
        if self._settlement:
            self._head.settle(*self._settlement)


class Appender:
    def __init__(self, key: SigningKey, system: Cipher, outside: CheckpointFile) -> None:
        self._key = key
        self._system = system
        self._outside = outside
        self._head = Head(system, Tree(), {})
        self._checked: Checkpoint | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint that this process has written or checked."""
        return self._head.checkpoint

    @property
    def extends_outside(self) -> bool:
        """Is the head known to extend the checkpoint file as this process last saw it?"""
        return self._outside.written or self._outside.known in (None, self._checked)

    def prepare(self, records: Sequence[Record]) -> Append:
        extension = self._head.extend(records, time.time_ns() // 1000, self._key)
        return Append(self._head, extension, self._system)

    async def catch_up(self, reader: Reader) -> None:
        """Take up the stored head, under the write lock. Raises Tampered if it must not be extended."""
        outside = self._outside.read() if self._outside.changed() else self._outside.known
        stored = await proofs.stored_checkpoint(reader, self._key.verifier)
        known = self._head.checkpoint
        if known and known.size <= stored.size <= known.size + _MAX_FOLLOW:
            await self._follow(self._head, reader, stored, outside)
            return
        if known:
            await proofs.require_extends(reader, stored, known, "the last checkpoint that this process saw")
        head = await self._load(reader)
        await self._follow(head, reader, stored, outside)
        self._head = head

    async def _follow(self, head: Head, reader: Reader, stored: Checkpoint, outside: Checkpoint | None) -> None:
        if outside and outside != stored and not self.extends_outside:
            await proofs.require_extends(reader, stored, outside, str(self._outside.path))
        start = head.tree.size
        rows = await reader.fetch(
            "SELECT leaf FROM records WHERE idx >= ? ORDER BY idx LIMIT ?", start, max(0, stored.size - start) + 1
        )
        head.follow([leaf for (leaf,) in rows], stored)
        self._checked = outside

    async def _load(self, reader: Reader) -> Head:
        [(settled, mac)] = await reader.fetch("SELECT settled, chains_mac FROM head")
        chains = dict(await reader.fetch("SELECT ns, last FROM chains"))
        if isinstance(settled, int) and all(type(ns) is str and type(last) is bytes for ns, last in chains.items()):
            head = Head(self._system, Tree(), chains)
            if mac == chains_mac(self._system, settled, head.settled_sum):
                head.tree = await proofs.subtree(reader, 0, (settled - 1) // TILE * TILE)
                return head
        raise Tampered("the stored ends of the namespaces' chains were altered")
