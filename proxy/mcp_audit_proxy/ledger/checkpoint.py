"""Checkpoints are C2SP signed notes (Ed25519). Nothing in a note is believed until its signature holds."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from mcp_audit_proxy.errors import Tampered

_ED25519 = b"\1"
_PRIVATE = "PRIVATE+KEY+"
# For a program that can make random bytes and cannot derive a key's id, as a Helm template.
_SEED = "SEED+"
_DASH = "\N{EM DASH} "


class Checkpoint(NamedTuple):
    size: int
    root: bytes
    note: bytes
    key: "VerifierKey"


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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VerifierKey) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def is_named_in(self, note: bytes) -> bool:
        """Does the note claim to be signed by this key?"""
        return signature_of(note, self.origin, self.id) is not None

    def signed_text(self, note: bytes) -> bytes | None:
        """The note's text, if this key signed it. Other signatures are ignored."""
        text = text_of(note)
        try:
            self._key.verify(signature_of(note, self.origin, self.id) or b"", text)
        except InvalidSignature:
            return None
        return text

    def open(self, note: object, what: str = "the checkpoint") -> Checkpoint:
        """Return what the note says. Raises Tampered unless this key signed it."""
        if not isinstance(note, bytes):
            raise Tampered(f"{what} is missing")
        try:
            origin, size, root = claims_of(self.signed_text(note) or b"")
        except ValueError:
            raise Tampered(f"{what} is not signed by the key of {self.origin}") from None
        if origin != self.origin:
            raise Tampered(f"{what} belongs to another log")
        return Checkpoint(size, root, note, self)


def text_of(note: bytes) -> bytes:
    return note.rpartition(b"\n\n")[0] + b"\n"


def signature_line(name: str, signature: bytes) -> bytes:
    return f"{_DASH}{name} {b64encode(signature).decode()}\n".encode()


def signature_of(note: bytes, name: str, key_id: bytes) -> bytes | None:
    """What the note gives as the signature of this key, unchecked."""
    with suppress(ValueError):
        *lines, rest = note.rpartition(b"\n\n")[2].decode().split("\n")
        for line in lines if not rest and all(line.startswith(_DASH) for line in lines) else ():
            signer, encoded = line.removeprefix(_DASH).split(" ")
            signature = b64decode(encoded, validate=True)
            if signer == name and signature[:4] == key_id and b64encode(signature).decode() == encoded:
                return signature[4:]
    return None


def claims_of(note: bytes) -> tuple[str, int, bytes]:
    """The origin, size and root that a note gives, whoever signed it. Raises ValueError."""
    origin, size, root = note.decode().split("\n")[:3]
    return origin, int(size), b64decode(root, validate=True)


class SigningKey:
    def __init__(self, origin: str, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.verifier = VerifierKey(origin, self._key.public_key().public_bytes_raw())
        self._origin = origin.encode()

    @classmethod
    def generate(cls, origin: str | None = None) -> "SigningKey":
        return cls(origin or f"mcp-audit-proxy/{os.urandom(16).hex()}", os.urandom(32))

    @classmethod
    def parse(cls, text: str) -> "SigningKey":
        """Raises ValueError."""
        if text.startswith(_SEED):
            origin, _, encoded = text.removeprefix(_SEED).partition("+")
            if not re.fullmatch("[!-~]+", origin):
                raise ValueError("an origin is ASCII without spaces")
            return cls(origin, b64decode(encoded, validate=True))
        origin, key_id, seed = _decode_key(text.removeprefix(_PRIVATE))
        key = cls(origin, seed)
        if key.verifier.id != key_id:
            raise ValueError("the key's id does not match the key")
        return key

    def secret_text(self) -> str:
        return _PRIVATE + _encode_key(self.verifier.origin, self.verifier.id, self._key.private_bytes_raw())

    def sign(self, size: int, root: bytes) -> Checkpoint:
        body = b"%b\n%d\n%b\n" % (self._origin, size, b64encode(root))
        return Checkpoint(size, root, sign_note(body, (self,)), self.verifier)

    def signature_line(self, text: bytes) -> bytes:
        return signature_line(self.verifier.origin, self.verifier.id + self._key.sign(text))


def sign_note(text: bytes, signers: Iterable[SigningKey]) -> bytes:
    return b"".join([text, b"\n", *(signer.signature_line(text) for signer in signers)])
