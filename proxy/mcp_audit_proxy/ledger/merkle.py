"""The Merkle tree of RFC 6962: hashing, which hashes make a proof, and checking one."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

STORED_LEVEL = 8
"""Nodes of this level and above are stored. Those below are recomputed from at most 256 leaves."""
TILE = 1 << STORED_LEVEL


class Node(NamedTuple):
    """The complete subtree over the 2**level leaves that begin at `position << level`."""

    level: int
    position: int
    hash: bytes


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\0" + leaf).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


class Tree:
    """The right edge of a tree, which is all that is needed to extend it."""

    __slots__ = ("edge", "nodes", "size")

    def __init__(self, size: int = 0, edge: Iterable[bytes] = ()) -> None:
        self.size = size
        self.edge = list(edge)
        self.nodes: list[Node] = []
        """The stored-level nodes completed so far. The owner may clear it."""

    def append(self, hashed: bytes) -> None:
        position, level, edge = self.size, 0, self.edge
        self.size = position + 1
        while position & 1:
            hashed = sha256(b"\1" + edge.pop() + hashed).digest()
            position >>= 1
            if (level := level + 1) >= STORED_LEVEL:
                self.nodes.append(Node(level, position, hashed))
        edge.append(hashed)

    def root(self) -> bytes:
        if not self.edge:
            return sha256().digest()
        hashed = self.edge[-1]
        for left in self.edge[-2::-1]:
            hashed = sha256(b"\1" + left + hashed).digest()
        return hashed


def subtrees(start: int, end: int) -> list[tuple[int, int]]:
    """The level and position of each complete subtree that covers a span of a proof, from the left."""
    found = []
    while start < end:
        level = (end - start).bit_length() - 1
        found.append((level, start >> level))
        start += 1 << level
    return found


def _middle(start: int, end: int) -> int:
    return start + (1 << (end - start - 1).bit_length() - 1)


def inclusion_spans(index: int, size: int) -> list[tuple[int, int]]:
    """The spans of leaves whose hashes prove that leaf `index` is in the tree, nearest first."""
    spans = []
    start, end = 0, size
    while end - start > 1:
        middle = _middle(start, end)
        if index < middle:
            spans.append((middle, end))
            end = middle
        else:
            spans.append((start, middle))
            start = middle
    return spans[::-1]


def consistency_spans(old_size: int, size: int) -> list[tuple[int, int]]:
    """The spans whose hashes prove that the tree of `old_size` leaves is a prefix, nearest first."""
    spans = []
    start, end = 0, size
    while end > old_size:
        middle = _middle(start, end)
        if old_size <= middle:
            spans.append((middle, end))
            end = middle
        else:
            spans.append((start, middle))
            start = middle
    if start:
        spans.append((start, end))
    return spans[::-1]


def includes(root: bytes, size: int, index: int, hashed: bytes, proof: Sequence[bytes]) -> bool:
    spans = inclusion_spans(index, size)
    if not 0 <= index < size or len(proof) != len(spans) or not _are_hashes(hashed, *proof):
        return False
    for (start, _), sibling in zip(spans, proof, strict=True):
        hashed = node_hash(sibling, hashed) if start < index else node_hash(hashed, sibling)
    return hashed == root


def extends(root: bytes, size: int, old_root: bytes, old_size: int, proof: Sequence[bytes]) -> bool:
    if not 0 < old_size <= size:
        return False
    spans = consistency_spans(old_size, size)
    if len(proof) != len(spans) or not _are_hashes(*proof):
        return False
    steps = list(zip(spans, proof, strict=True))
    # The walk starts at the old tree's last complete subtree, which is the old root if there is only one.
    old = new = steps.pop(0)[1] if spans and spans[0][1] == old_size else old_root
    for (start, _), sibling in steps:
        if start < old_size:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
        else:
            new = node_hash(new, sibling)
    return old == old_root and new == root


def _are_hashes(*values: bytes) -> bool:
    return all(len(value) == 32 for value in values)
