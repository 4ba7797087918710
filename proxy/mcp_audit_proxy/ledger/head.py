"""The end of the log as a writer knows it. It moves only to states that the key has signed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger.checkpoint import Checkpoint, SigningKey
from mcp_audit_proxy.ledger.cipher import Cipher
from mcp_audit_proxy.ledger.merkle import Tree, leaf_hash
from mcp_audit_proxy.ledger.record import Record

LEAF_MAC = b"leaf\0"
"""A record's MAC is the system's, of this and its leaf hash."""


def chains_sum(system: Cipher, chains: Mapping[str, bytes]) -> int:
    """A keyed sum over chains' last hashes, which can be updated one chain at a time."""
    total = 0
    for ns, last in chains.items():
        total ^= int.from_bytes(system.mac(b"chain\0" + last + ns.encode()))
    return total


def chains_mac(system: Cipher, size: int, total: int) -> bytes:
    """Vouches for the `chains` table, so that no one can make a writer skip a record of a chain."""
    return system.mac(b"chains\0%d\0%d" % (size, total))


@dataclass(slots=True)
class Extension:
    """Records that follow the head, and the checkpoint over them."""

    tree: Tree
    chains: dict[str, bytes]
    time_us: int
    checkpoint: Checkpoint
    rows: list[Any]
    """Index, leaf, MAC and sealed payload of each record, in one flat list."""


class Head:
    def __init__(self, system: Cipher, tree: Tree, chains: dict[str, bytes]) -> None:
        self._system = system
        self.tree = tree
        self.checkpoint: Checkpoint | None = None
        self._time_us = 0
        self._settled = chains
        self._unsettled: dict[str, bytes] = {}
        self.settled_sum = chains_sum(system, chains)

    def extend(self, records: Iterable[Record], now_us: int, key: SigningKey) -> Extension:
        """Place and sign `records`. The head stays where it is until `advance`."""
        tree = Tree(self.tree.size, self.tree.edge)
        time_us = max(now_us, self._time_us)
        chains: dict[str, bytes] = {}
        rows: list[Any] = []
        mac = self._system.mac
        for record in records:
            record.seal()
            ns = record.namespace.id
            prev = chains.get(ns) or self._unsettled.get(ns) or self._settled.get(ns)
            leaf = record.leaf(tree.size, time_us, prev)
            chains[ns] = hashed = leaf_hash(leaf)
            rows += (tree.size, leaf, mac(LEAF_MAC + hashed), record.sealed)
            tree.append(hashed)
        return Extension(tree, chains, time_us, key.sign(tree.size, tree.root()), rows)

    def follow(self, leaves: Sequence[Any], checkpoint: Checkpoint) -> list[dict[str, Any]]:
        """Move past what another writer added, and return it. Raises Tampered unless that leads to `checkpoint`."""
        tree = Tree(self.tree.size, self.tree.edge)
        hashes = [leaf_hash(leaf if isinstance(leaf, bytes) else b"") for leaf in leaves]
        for hashed in hashes:
            tree.append(hashed)
        if (tree.size, tree.root()) != (checkpoint.size, checkpoint.root):
            raise Tampered("the newest records are not the ones that the stored checkpoint signs")
        read = [orjson.loads(leaf) for leaf in leaves]
        chains = {leaf["ns"]: hashed for leaf, hashed in zip(read, hashes, strict=True)}
        self.advance(Extension(tree, chains, read[-1]["time"] if read else self._time_us, checkpoint, []))
        return read

    def advance(self, extension: Extension) -> None:
        self.tree = extension.tree
        self.checkpoint = extension.checkpoint
        self._time_us = extension.time_us
        self._unsettled |= extension.chains

    def settlement(self, extension: Extension) -> tuple[dict[str, bytes], int]:
        """The rows of `chains` that are out of date at the end of `extension`, and the new sum."""
        changed = self._unsettled | extension.chains
        before = {ns: self._settled[ns] for ns in changed if ns in self._settled}
        return changed, self.settled_sum ^ chains_sum(self._system, before) ^ chains_sum(self._system, changed)

    def settle(self, changed: Mapping[str, bytes], total: int) -> None:
        self._settled.update(changed)
        self._unsettled.clear()
        self.settled_sum = total
