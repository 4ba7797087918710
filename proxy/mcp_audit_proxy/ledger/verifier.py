"""Checks leaves against a checkpoint, one at a time and in flat memory. Trust is passed in.

The numbers in comments are those of "Verifying" in docs/log-format.md.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.ledger.checkpoint import Checkpoint, VerifierKey
from mcp_audit_proxy.ledger.merkle import Tree, includes, leaf_hash
from mcp_audit_proxy.ledger.record import MAX_LEAF_BYTES


@dataclass
class Verdict:
    """What an intact log was found to prove."""

    origin: str
    size: int
    records: int
    payloads: int
    complete: bool = True
    outside: dict[str, int] = field(default_factory=dict)
    """For each checkpoint that was kept elsewhere, how many records it vouches for."""


class Verifier:
    def __init__(self, key: VerifierKey, outside: Mapping[str, Checkpoint], *, complete: bool = True) -> None:
        self._key = key
        self._outside = outside
        self._outside_sizes = {checkpoint.size for checkpoint in outside.values()}
        self._complete = complete
        self.tree = Tree()
        self.chains: dict[str, tuple[int, bytes]] = {}
        """The index and hash of each chain's last record so far."""
        self.hash = b""
        self._unlinked: dict[int, bytes] = {}
        self._count = 0
        self._next = 0
        self._time = 0
        self._unknown_version: int | None = None

    def add(self, index: object, text: object) -> dict[str, Any]:
        """Check the next leaf and return it. It is known to be authentic only once `finish` has returned."""
        # 1. Records come in order, and none is missing.
        if type(index) is not int or index < self._next:
            raise Tampered("it is out of order", self._next)
        if index != self._next and self._complete:
            raise Tampered("it is missing", self._next)
        # 2. The leaf is well formed, and in its own place.
        try:
            if type(text) is not bytes or len(text) > MAX_LEAF_BYTES:
                raise ValueError
            leaf: dict[str, Any] = orjson.loads(text)
            self.hash = hashed = leaf_hash(text)
            if leaf["v"] != 1:
                self._skip_unknown_version(index)
            elif self._unknown_version is None:
                self._check_links(index, leaf, hashed)
        except (ValueError, KeyError, TypeError):
            raise Tampered("it is not a valid leaf", index) from None
        self._next = index + 1
        self._count += 1
        if self._complete:
            self.tree.append(hashed)
            if self._next in self._outside_sizes:
                self._check_outside()
        return leaf

    def _skip_unknown_version(self, index: int) -> None:
        # The tree is still checked, so that editing `v` cannot turn "tampered" into "could not check".
        if self._unknown_version is None:
            self._unknown_version = index

    def _check_links(self, index: int, leaf: Mapping[str, Any], hashed: bytes) -> None:
        if leaf["index"] != index:
            raise Tampered(f"its leaf belongs at index {leaf['index']}", index)
        # 3. Time never decreases.
        if leaf["time"] < self._time:
            raise Tampered("it is dated before the record ahead of it", index)
        self._time = leaf["time"]
        # 4. Record 0 names the key.
        if index == 0 and (leaf["kind"], leaf["key"]) != ("genesis", str(self._key)):
            raise Tampered("it does not name the key that was given", index)
        # 5. Each namespace's chain is unbroken.
        ns = leaf["ns"]
        if last := self.chains.get(ns):
            if leaf["prev"] != last[1].hex():
                if self._complete or last[0]:
                    raise Tampered(f"it is not the record that record {index} follows in its chain", last[0])
                self._unlinked[0] = last[1]
        elif leaf["prev"] is not None and self._complete:
            raise Tampered("it follows a record that is not in the log", index)
        self.chains[ns] = (index, hashed)

    def _check_outside(self) -> None:
        # 8. Checkpoints kept elsewhere sign a prefix of this log.
        for name, checkpoint in self._outside.items():
            if checkpoint.size == self.tree.size and checkpoint.root != self.tree.root():
                raise self._wrong_root(name)

    def finish(self, checkpoint: Checkpoint, proofs: Mapping[int, Sequence[bytes]], payloads: int) -> Verdict:
        # 7. The leaves are those that the checkpoint signs.
        if self._complete:
            self._check_whole(checkpoint)
        if self._unknown_version is not None:
            raise ProxyError(f"record {self._unknown_version} has a newer format", "upgrade mcp-audit-proxy")
        if not self._complete:
            self._check_proofs(checkpoint, proofs)
        sizes = {name: outside.size for name, outside in self._outside.items()}
        return Verdict(self._key.origin, checkpoint.size, self._count, payloads, self._complete, sizes)

    def _check_whole(self, checkpoint: Checkpoint) -> None:
        for name, signed in {"the checkpoint": checkpoint, **self._outside}.items():
            if self.tree.size < signed.size:
                reason = f"it is missing: the log ends here, but {name} covers {signed.size} records"
                raise Tampered(reason, self.tree.size)
        if self.tree.size > checkpoint.size:
            raise Tampered("no checkpoint signs it", checkpoint.size)
        if self.tree.root() != checkpoint.root:
            raise self._wrong_root("the checkpoint")

    def _check_proofs(self, checkpoint: Checkpoint, proofs: Mapping[int, Sequence[bytes]]) -> None:
        ends = self._unlinked | dict(self.chains.values())
        for index, hashed in sorted(ends.items()):
            if index not in proofs or not includes(checkpoint.root, checkpoint.size, index, hashed, proofs[index]):
                raise Tampered("it is not proven to be in the signed log", index)
        if missing := proofs.keys() - ends.keys() - {0}:
            raise Tampered("it is missing, though its proof is there", min(missing))
        if self._outside:
            raise ProxyError(
                "a partial export cannot show that it holds all that a checkpoint covers", "export the whole log"
            )

    def _wrong_root(self, name: str) -> Tampered:
        # The chains held, so the change is in a chain's last record, or the chain was redone up to it.
        ends = sorted(index for index, _ in self.chains.values())
        listed = ", ".join(map(str, ends[:10])) + (", ..." if len(ends) > 10 else "")
        return Tampered(f"the records are not the ones that {name} signs; the change is in a chain ending at {listed}")
