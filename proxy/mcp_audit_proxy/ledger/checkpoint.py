"""Checkpoints are C2SP signed notes (Ed25519). Nothing in a note is read until its signature holds."""

import os
from base64 import b64decode, b64encode
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from mcp_audit_proxy.errors import Tampered

_ED25519 = b"\1"
_PRIVATE = "PRIVATE+KEY+"
_DASH = "\N{EM DASH} "


class Checkpoint(NamedTuple):
    size: int
    root: bytes
    note: bytes


def _decode_key(text: str) -> tuple[str, bytes, bytes]:
    name, key_id, encoded = text.strip().split("+", 2)
    key = b64decode(encoded, validate=True)
    if key[:1] != _ED25519:
        raise ValueError("not an Ed25519 key")
    return name, bytes.fromhex(key_id), key[1:]


def _encode_key(name: str, key_id: bytes, key: bytes) -> str:
    return f"{name}+{key_id.hex()}+{b64encode(_ED25519 + key).decode()}"


class VerifierKey:
    """A log's public key. Its name is the log's origin."""

    def __init__(self, origin: str, public: bytes) -> None:
        self.origin = origin
        self.id = sha256(origin.encode() + b"\n" + _ED25519 + public).digest()[:4]
        self._key = Ed25519PublicKey.from_public_bytes(public)
        self._text = _encode_key(origin, self.id, public)

    @classmethod
    def parse(cls, text: str) -> "VerifierKey":
        """Raises ValueError."""
        origin, key_id, public = _decode_key(text)
        key = cls(origin, public)
        if key.id != key_id:
            raise ValueError("the key's id does not match the key")
        return key

    def __str__(self) -> str:
        return self._text

    def open(self, note: object, what: str = "the checkpoint") -> Checkpoint:
        """Return what the note says. Raises Tampered unless this key signed it. Other signatures are ignored."""
        if not isinstance(note, bytes):
            raise Tampered(f"{what} is missing")
        try:
            body, _, signatures = note.rpartition(b"\n\n")
            self._key.verify(self._signature(signatures.decode()), body + b"\n")
            origin, size, root = body.decode().split("\n")[:3]
            checkpoint = Checkpoint(int(size), b64decode(root, validate=True), note)
        except (ValueError, InvalidSignature):
            raise Tampered(f"{what} is not signed by the key of {self.origin}") from None
        if origin != self.origin:
            raise Tampered(f"{what} belongs to another log")
        return checkpoint

    def _signature(self, lines: str) -> bytes:
        *signatures, rest = lines.split("\n")
        if rest or not all(line.startswith(_DASH) for line in signatures):
            raise ValueError("not a note")
        for line in signatures:
            name, encoded = line.removeprefix(_DASH).split(" ")
            signature = b64decode(encoded, validate=True)
            if name == self.origin and signature[:4] == self.id and b64encode(signature).decode() == encoded:
                return signature[4:]
        raise ValueError("no signature by this key")


class SigningKey:
    def __init__(self, origin: str, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.verifier = VerifierKey(origin, self._key.public_key().public_bytes_raw())
        self._origin = origin.encode()
        self._signed_by = f"\n{_DASH}{origin} ".encode()

    @classmethod
    def generate(cls) -> "SigningKey":
        return cls(f"mcp-audit-proxy/{os.urandom(16).hex()}", os.urandom(32))

    @classmethod
    def parse(cls, text: str) -> "SigningKey":
        """Raises ValueError."""
        origin, key_id, seed = _decode_key(text.removeprefix(_PRIVATE))
        key = cls(origin, seed)
        if key.verifier.id != key_id:
            raise ValueError("the key's id does not match the key")
        return key

    def secret_text(self) -> str:
        return _PRIVATE + _encode_key(self.verifier.origin, self.verifier.id, self._key.private_bytes_raw())

    def sign(self, size: int, root: bytes) -> Checkpoint:
        body = b"%b\n%d\n%b\n" % (self._origin, size, b64encode(root))
        signature = b64encode(self.verifier.id + self._key.sign(body))
        return Checkpoint(size, root, b"%b%b%b\n" % (body, self._signed_by, signature))
