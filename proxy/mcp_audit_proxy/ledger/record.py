"""A record is a permanent leaf and an erasable payload, tied together by a salted digest."""

import os
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

import orjson

from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol.frames import load

SALT_BYTES = 32
MAX_LEAF_BYTES = 65_535
# What is left for a kind's own fields beside the ones that every leaf has.
_MAX_FIELDS_BYTES = MAX_LEAF_BYTES - 512


def members(values: Mapping[str, Any]) -> bytes:
    """The inside of a JSON object, with a leading comma, so that such pieces can be joined.

    A value that is bytes is taken as JSON text.
    """
    return b"," + orjson.dumps(values, default=orjson.Fragment)[1:-1] if values else b""


class Record:
    """A record that has not yet been given its place in the log."""

    __slots__ = ("digest", "fields", "kind", "ns", "sealed")

    def __init__(
        self, namespace: Namespace, kind: str, fields: bytes = b"", context: bytes = b"", frame: bytes = b""
    ) -> None:
        """`fields` go in the leaf and `context` in the payload. Both come from `members`."""
        if len(fields) > _MAX_FIELDS_BYTES:
            raise ValueError("the leaf would be too large")
        salted = b'%b{"namespace":%b%b}\n%b' % (
            os.urandom(SALT_BYTES),
            orjson.dumps(namespace.name),
            context,
            frame,
        )
        self.kind = kind
        self.ns = namespace.id
        self.fields = fields
        self.digest = sha256(salted).hexdigest()
        self.sealed = namespace.seal(salted)

    def leaf(self, index: int, time_us: int, prev: bytes | None) -> bytes:
        link = f'"{prev.hex()}"' if prev else "null"
        start = (
            f'{{"v":1,"index":{index},"time":{time_us},"kind":"{self.kind}","ns":"{self.ns}",'
            f'"prev":{link},"digest":"{self.digest}"'
        )
        return b"%b%b}" % (start.encode(), self.fields)


class Payload(NamedTuple):
    line: bytes
    frame: bytes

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
    salted = open_salted(namespace, leaf, sealed)
    end = salted.index(b"\n", SALT_BYTES)
    return Payload(salted[SALT_BYTES:end], salted[end + 1 :])
