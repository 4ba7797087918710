"""Encryption at rest, and keyed hashes. Each ciphertext names its format and its key."""

import hashlib
import hmac
import itertools
import os

import orjson
import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from mcp_audit_proxy.errors import Tampered

KEY_BYTES = 32

_AES_GCM, _ZSTD_AES_GCM = b"\1", b"\2"
_MIN_COMPRESSED_BYTES = 4 << 10
# As good as the next level on text, and it passes over base64 and the like at almost no cost.
_LEVEL = -1
# Readers take payloads by their stored size, so padding keeps one from being far larger when it is opened.
_MAX_RATIO = 8
_LABEL_END = 5
_NONCE_END = _LABEL_END + 12

# Random nonces wear out after 2**32 messages, which a busy namespace reaches within days. Counting
# up from a random start, two processes collide only if their whole ranges overlap in 2**95.
_nonces = itertools.count(int.from_bytes(os.urandom(12)) >> 1)


class Cipher:
    __slots__ = ("_aead", "_labels", "_mac", "label")

    def __init__(self, key: bytes) -> None:
        if len(key) != KEY_BYTES:
            raise ValueError(f"a key has {KEY_BYTES} bytes")
        self._aead = AESGCM(hmac.digest(key, b"encrypt", "sha256"))
        self._mac = hashlib.blake2b(key=hmac.digest(key, b"mac", "sha256"), digest_size=16)
        self.label = _AES_GCM + hmac.digest(key, b"label", "sha256")[: _LABEL_END - 1]
        self._labels = (self.label, _ZSTD_AES_GCM + self.label[1:])

    def seal(self, plain: bytes, purpose: bytes = b"", *, compress: bool = False) -> bytes:
        nonce, label = next(_nonces).to_bytes(12), self.label
        if compress and len(plain) >= _MIN_COMPRESSED_BYTES:
            packed = zstandard.compress(plain, _LEVEL).ljust(len(plain) // _MAX_RATIO, b"\0")
            if len(packed) < len(plain):
                plain, label, purpose = packed, self._labels[1], _ZSTD_AES_GCM + purpose
        return b"".join((label, nonce, self._aead.encrypt(nonce, plain, purpose)))

    def is_named_in(self, sealed: object) -> bool:
        return isinstance(sealed, bytes) and sealed.startswith(self.label)

    def unseal(self, sealed: object, purpose: bytes = b"") -> bytes:
        if not isinstance(sealed, bytes) or not sealed.startswith(self._labels):
            raise Tampered("encrypted data is missing, or is not under the expected key")
        nonce, ciphertext = sealed[_LABEL_END:_NONCE_END], memoryview(sealed)[_NONCE_END:]
        try:
            if sealed.startswith(_AES_GCM):
                return self._aead.decrypt(nonce, ciphertext, purpose)
            packed = self._aead.decrypt(nonce, ciphertext, _ZSTD_AES_GCM + purpose)
            return zstandard.ZstdDecompressor().decompress(packed, allow_extra_data=True)
        except (InvalidTag, ValueError):
            raise Tampered("encrypted data was altered") from None

    def mac(self, data: bytes) -> bytes:
        state = self._mac.copy()
        state.update(data)
        return state.digest()


class Namespace(Cipher):
    """A tenant. The log knows it by a random id; its name and content are under its own key."""

    __slots__ = ("id", "name", "quoted_name")

    def __init__(self, namespace_id: str, name: str, key: bytes) -> None:
        super().__init__(key)
        self.id = namespace_id
        self.name = name
        self.quoted_name = orjson.dumps(name)

    def blind(self, text: str) -> str:
        """What a leaf holds in place of text that a caller chose."""
        return "#" + self.mac(b"text\0" + text.encode(errors="replace")).hex()
