"""A record is a permanent leaf and an erasable payload, tied together by a salted digest."""

import os
import re
import struct
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

import orjson
from msgspec import Struct

from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol.frames import load

SALT_BYTES = 32
MAX_LEAF_BYTES = 65_535
TOMBSTONE_BYTES = 9
# What is left for a kind's own fields beside the ones that every leaf has.
_MAX_FIELDS_BYTES = MAX_LEAF_BYTES - 512
_SALTS = struct.Struct(f"{SALT_BYTES}s" * 256)
_CALL = re.compile(rb',"call":"(\w+)"')
_salts: list[bytes] = []


def members(values: Mapping[str, Any]) -> bytes:
    """The inside of a JSON object, with a leading comma, so that such pieces can be joined.

    A value that is bytes is taken as JSON text.
    """
    return b"," + orjson.dumps(values, default=orjson.Fragment)[1:-1] if values else b""


def _salt() -> bytes:
    """Asking the system for each one would cost more than hashing and encrypting the record."""
    try:
        return _salts.pop()
    except IndexError:
        salt, *rest = _SALTS.unpack(os.urandom(_SALTS.size))
        _salts.extend(rest)
        return bytes(salt)


def tombstone(erasure: int) -> bytes:
    """What stands in place of a sealed payload: the index of the record that accounts for its absence."""
    return b"\0" + erasure.to_bytes(TOMBSTONE_BYTES - 1)


def erased_by(sealed: object) -> int | None:
    if type(sealed) is bytes and len(sealed) == TOMBSTONE_BYTES and sealed[0] == 0:
        return int.from_bytes(sealed[1:], signed=True)
    return None


class Record(Struct, eq=False):
    """A record that has not yet been given its place in the log."""

    namespace: Namespace
    kind: str
    fields: bytes = b""
    """For the leaf, from `members`."""
    context: bytes = b""
    """For the payload, from `members`."""
    frame: bytes = b""
    sealed: bytes = b""
    size: int = 0
    _digest: str = ""

    def __post_init__(self) -> None:
        if len(self.fields) > _MAX_FIELDS_BYTES:
            raise ValueError("the leaf would be too large")
        self.size = len(self.context) + len(self.frame)

    def seal(self) -> None:
        """Salt, hash and encrypt the payload, unless that is done. A group's take half as long together as apart."""
        if not self.sealed:
            namespace = self.namespace
            salted = b"".join((_salt(), b'{"namespace":', namespace.quoted_name, self.context, b"}\n", self.frame))
            self._digest, self.context, self.frame = sha256(salted).hexdigest(), b"", b""
            self.sealed = namespace.seal(salted, compress=True)

    @property
    def call_id(self) -> str:
        return found[1].decode() if (found := _CALL.search(self.fields)) else ""

    def strip(self, erasure: int) -> None:
        """Store it without its payload, and say so in its leaf."""
        self.seal()
        if erased_by(self.sealed) is None:
            self.sealed = tombstone(erasure)
            self.fields += b',"erased":%d' % erasure

    def leaf(self, index: int, time_us: int, prev: bytes | None) -> bytes:
        """It must have been sealed."""
        link = f'"{prev.hex()}"' if prev else "null"
        common = (
            f'{{"v":1,"index":{index},"time":{time_us},"kind":"{self.kind}","ns":"{self.namespace.id}",'
            f'"prev":{link},"digest":"{self._digest}"'
        )
        return b"".join((common.encode(), self.fields, b"}"))


class Payload(NamedTuple):
    line: bytes
    frame: bytes

    @classmethod
    def within(cls, salted: bytes) -> "Payload":
        end = salted.index(b"\n", SALT_BYTES)
        return cls(salted[SALT_BYTES:end], salted[end + 1 :])

    @property
    def context(self) -> dict[str, Any]:
        context: dict[str, Any] = load(self.line)
        return context


def open_salted(namespace: Namespace, leaf: Mapping[str, Any], sealed: object) -> bytes:
    """Decrypt a record's salt and payload. Raises Tampered unless they are what the leaf commits to."""
    try:
        salted = namespace.unseal(sealed)
    except Tampered:
        reason = "is missing, and no erasure covers it" if sealed is None else "was altered"
        raise Tampered(f"its payload {reason}", leaf["index"]) from None
    check_digest(leaf, salted)
    return salted


def check_digest(leaf: Mapping[str, Any], salted: bytes) -> None:
    if sha256(salted).hexdigest() != leaf.get("digest"):
        raise Tampered("its payload does not match its digest", leaf["index"])


def open_payload(namespace: Namespace, leaf: Mapping[str, Any], sealed: object) -> Payload:
    return Payload.within(open_salted(namespace, leaf, sealed))
