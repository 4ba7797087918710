"""The two secrets that the database never holds: the signing key and the wrapping key."""

import os
from base64 import b64decode, b64encode
from dataclasses import dataclass
from pathlib import Path

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.files import replace_file
from mcp_audit_proxy.ledger.checkpoint import SigningKey
from mcp_audit_proxy.ledger.cipher import KEY_BYTES, Cipher


@dataclass(frozen=True)
class Keys:
    signing: SigningKey
    wrapping: Cipher


def keys_exist(folder: Path) -> bool:
    return (folder / "signing.key").exists()


def generate_keys(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    replace_file(folder / "wrapping.key", b64encode(os.urandom(KEY_BYTES)) + b"\n")
    # Written last, because its presence says that the folder is whole.
    replace_file(folder / "signing.key", SigningKey.generate().secret_text().encode() + b"\n")


def load_keys(folder: Path) -> Keys:
    try:
        signing = SigningKey.parse((folder / "signing.key").read_text("utf-8-sig"))
        wrapping = Cipher(b64decode((folder / "wrapping.key").read_text("utf-8-sig")))
    except (OSError, ValueError) as error:
        raise ProxyError(
            f"cannot read the keys in {folder}: {error}",
            "restore the folder from a backup; new keys are made only for an empty store",
        ) from None
    return Keys(signing, wrapping)
