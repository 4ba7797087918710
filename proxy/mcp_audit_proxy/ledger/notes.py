"""Some records must not be undone by a restore, so each is also noted outside the database, for `recover`."""

import asyncio
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import orjson

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.files import replace_file
from mcp_audit_proxy.ledger.cipher import Cipher
from mcp_audit_proxy.ledger.merkle import leaf_hash
from mcp_audit_proxy.ledger.vouching import is_authentic
from mcp_audit_proxy.plugin import Reader

_FOLDER = "notes"
_KINDS = ["revocation", "erasure", "hold", "release", "attestation"]
_NEW = """
    SELECT leaf, mac FROM entries e JOIN records USING (idx)
    WHERE e.call IS NULL AND e.kind {one_of} AND +e.idx >= ? AND +e.idx < ?
"""


class Notes:
    """A file for each leaf, named by its hash, so that processes need no lock and folders can be merged."""

    def __init__(self, checkpoints: Path, system: Cipher) -> None:
        self._checkpoints = checkpoints
        self._system = system
        self._seen = 0

    async def keep(self, reader: Reader, size: int) -> None:
        """Note what is among the first `size` records, which must have been indexed."""
        rows = await reader.fetch(_NEW, _KINDS, self._seen, size)
        if leaves := [leaf for leaf, mac in rows if is_authentic(self._system, leaf, mac)]:
            await asyncio.to_thread(_write, self._checkpoints, leaves)
        self._seen = size


def read_notes(checkpoints: Path) -> list[dict[str, Any]]:
    """The leaves noted in a folder, oldest first."""
    return sorted(map(orjson.loads, _leaves(checkpoints)), key=lambda leaf: (leaf["time"], leaf["index"]))


def copy_notes(source: Path, target: Path) -> None:
    _write(target, _leaves(source))


def _leaves(checkpoints: Path) -> Iterator[bytes]:
    for path in checkpoints.glob(f"{_FOLDER}/{'[0-9a-f]' * 64}"):
        if leaf_hash(leaf := path.read_bytes()).hex() != path.name:
            raise ProxyError(f"{path} was altered", "take it from another replica, or delete it")
        yield leaf


def _write(checkpoints: Path, leaves: Iterable[bytes]) -> None:
    for leaf in leaves:
        if not (path := checkpoints / _FOLDER / leaf_hash(leaf).hex()).exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(path, leaf)
