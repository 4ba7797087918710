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
from mcp_audit_proxy.ledger.keys import Keys
from mcp_audit_proxy.ledger.merkle import TILE, Tree
from mcp_audit_proxy.ledger.outside import CheckpointFile
from mcp_audit_proxy.ledger.record import Record
from mcp_audit_proxy.plugin import Reader
from mcp_audit_proxy.store.database import Rows, Statement

# Further behind than this, starting again from the stored nodes is quicker than rehashing.
_MAX_FOLLOW = 8 * TILE
_HEAD_AND_TAIL = """
    SELECT -1, checkpoint FROM head WHERE {newest}
    UNION ALL SELECT * FROM (SELECT idx, leaf FROM records WHERE idx >= ? ORDER BY idx LIMIT ?) tail
    ORDER BY 1
"""
_MOVE_HEAD = "UPDATE head SET checkpoint = ?%s WHERE {newest} AND checkpoint = ?"


class Append:
    """The writes of one commit."""

    def __init__(self, head: Head, extension: Extension, system: Cipher) -> None:
        self.extension = extension
        tree, note = extension.tree, extension.checkpoint.note
        self.inserts = [Rows("records", 4, extension.rows)]
        self.settlement = None
        self.guard: Statement
        if head.checkpoint and not tree.nodes:
            self.guard = (_MOVE_HEAD % "", (note, head.checkpoint.note))
            return
        # Once a tile, store what saves the next writer from reading further back than that.
        self.settlement = changed, total = head.settlement(extension)
        row = (note, tree.size, chains_mac(system, tree.size, total))
        if head.checkpoint:
            self.guard = (_MOVE_HEAD % ", settled = ?, chains_mac = ?", (*row, head.checkpoint.note))
        else:
            self.guard = ("INSERT INTO head VALUES (?, ?, ?)", row)
        self.inserts += [
            Rows.of("nodes", tree.nodes),
            Rows.of("chains", list(changed.items()), "ON CONFLICT (ns) DO UPDATE SET last = excluded.last"),
        ]

    @property
    def last_record(self) -> tuple[int, bytes]:
        """Its index and leaf. No other commit can have written the same."""
        index, leaf, *_ = self.extension.rows[-4:]
        return index, leaf


class Appender:
    def __init__(self, keys: Keys, system: Cipher, outside: CheckpointFile | None) -> None:
        self._keys = keys
        self._system = system
        self._outside = outside
        self._key = keys.signing[-1]
        self._head = Head(system, Tree(), {})
        self._following: Checkpoint | None = None
        self._checked: Checkpoint | None = None
        self.may_have_missed_erasures = False
        self.checkpoint: Checkpoint | None = None
        """The newest checkpoint that this process knows to be durable."""

    @property
    def extends_outside(self) -> bool:
        """Is `checkpoint` known to extend the checkpoint file as this process last saw it?"""
        return not self._outside or self._outside.written or self._outside.known in (None, self._checked)

    def prepare(self, records: Sequence[Record], key: SigningKey | None = None) -> Append:
        extension = self._head.extend(records, time.time_ns() // 1000, key or self._key)
        return Append(self._head, extension, self._system)

    def committed(self, append: Append | None) -> None:
        if append:
            self._head.advance(append.extension)
            if append.settlement:
                self._head.settle(*append.settlement)
        self.checkpoint, self._checked = self._head.checkpoint, self._following

    def aborted(self) -> None:
        """What was seen in a transaction that did not commit may have been on the primary alone, and be gone."""
        if self._head.checkpoint != self.checkpoint:
            self._head = Head(self._system, Tree(), {})

    async def catch_up(self, reader: Reader) -> Checkpoint:
        """Take up the stored head, under the write lock. Raises Tampered if it must not be extended."""
        file, head, known = self._outside, self._head, self.checkpoint
        outside = None if not file else file.read() if file.changed() else file.known
        rows = await reader.fetch(_HEAD_AND_TAIL, head.tree.size, _MAX_FOLLOW if head.checkpoint else 0)
        notes = [note for idx, note in rows if idx < 0]
        stored = known if known and notes == [known.note] else proofs.open_head(notes, self._keys)
        if known and known.key.origin != stored.key.origin:
            raise Tampered("the store was restored while this process ran", hint="restart it")
        if any(earlier and self._keys.age(earlier) < self._keys.age(stored) for earlier in (known, outside)):
            raise Tampered("the stored checkpoint is signed by a key that was replaced: it was rolled back or forged")
        if file and outside and outside != stored and not self.extends_outside:
            await proofs.require_extends(reader, stored, outside, str(file.path))
        if not head.checkpoint or not 0 <= stored.size - head.tree.size < _MAX_FOLLOW:
            if known:
                await proofs.require_extends(reader, stored, known, "the last checkpoint that this process saw")
            head = await self._load(reader)
            rows = await reader.fetch(_HEAD_AND_TAIL, head.tree.size, max(0, stored.size - head.tree.size) + 1)
        leaves = head.follow([leaf for _, leaf in rows[1:]], stored)
        self.may_have_missed_erasures |= head is not self._head or any(leaf["kind"] == "erasure" for leaf in leaves)
        self._head, self._key, self._following = head, self._keys.signer_of(stored), outside
        return stored

    async def _load(self, reader: Reader) -> Head:
        [(settled, mac)] = await reader.fetch("SELECT settled, chains_mac FROM head WHERE {newest}")
        chains = dict(await reader.fetch("SELECT ns, last FROM chains"))
        if isinstance(settled, int) and all(type(ns) is str and type(last) is bytes for ns, last in chains.items()):
            head = Head(self._system, Tree(), chains)
            if mac == chains_mac(self._system, settled, head.settled_sum):
                head.tree = await proofs.subtree(reader, 0, (settled - 1) // TILE * TILE)
                return head
        raise Tampered("the stored ends of the namespaces' chains were altered")
