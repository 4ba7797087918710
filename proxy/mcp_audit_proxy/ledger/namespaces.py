"""Each namespace has a key of its own, stored with its name under the wrapping key."""

import os
from collections.abc import Mapping
from typing import Any

from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.ledger.cipher import KEY_BYTES, Cipher, Namespace
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.ledger.writer import Change
from mcp_audit_proxy.plugin import Reader

MAX_NAME_LENGTH = 200
SYSTEM = ""


def new_namespace(wrapping: Cipher, name: str) -> tuple[Namespace, bytes]:
    """Return a namespace and its sealed form."""
    namespace_id = os.urandom(8).hex() if name else SYSTEM
    key = os.urandom(KEY_BYTES)
    return Namespace(namespace_id, name, key), wrapping.seal(key + name.encode(), namespace_id.encode())


def unwrap(wrapping: Cipher, namespace_id: str, sealed: object) -> Namespace:
    try:
        plain = wrapping.unseal(sealed, str(namespace_id).encode())
    except Tampered:
        raise Tampered(f'the key of namespace "{namespace_id}" is missing or was altered') from None
    return Namespace(namespace_id, plain[KEY_BYTES:].decode(), plain[:KEY_BYTES])


async def load_namespace(reader: Reader, wrapping: Cipher, namespace_id: str) -> Namespace:
    rows = await reader.fetch("SELECT sealed FROM namespaces WHERE id = ?", namespace_id)
    return unwrap(wrapping, namespace_id, rows[0][0] if rows else None)


class Namespaces:
    def __init__(self, reader: Reader, wrapping: Cipher, system: Namespace) -> None:
        self._reader = reader
        self._wrapping = wrapping
        self.system = system
        self._by_id = {SYSTEM: system}

    async def get(self, namespace_id: str) -> Namespace:
        if namespace_id not in self._by_id:
            self._by_id[namespace_id] = await load_namespace(self._reader, self._wrapping, namespace_id)
        return self._by_id[namespace_id]

    async def find(self, name: str, reader: Reader | None = None) -> Namespace | None:
        query = "SELECT id, sealed FROM namespaces WHERE lookup = ? AND id <> ''"
        for namespace_id, sealed in await (reader or self._reader).fetch(query, self.system.blind(name)):
            namespace = unwrap(self._wrapping, namespace_id, sealed)
            if namespace.name != name:
                raise Tampered("the table of namespaces was altered")
            return namespace
        return None

    async def all(self) -> list[Namespace]:
        rows = await self._reader.fetch("SELECT id, sealed FROM namespaces WHERE id <> ''")
        return [unwrap(self._wrapping, *row) for row in rows]

    async def ensure(self, change: Change, name: str, actor: Mapping[str, Any]) -> Namespace:
        """Return the namespace of this name, making it a part of `change` if it is new."""
        check_name(name, "a namespace")
        if found := await self.find(name, change):
            return found
        namespace, sealed = new_namespace(self._wrapping, name)
        change.insert("namespaces", [(namespace.id, self.system.blind(name), sealed)])
        change.records.append(Record(namespace, "namespace", context=members(actor)))
        return namespace


def is_name(name: str) -> bool:
    # No environment variable can carry a NUL, and no JSON text a lone surrogate.
    return 0 < len(name) <= MAX_NAME_LENGTH and not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name)


def check_name(name: str, what: str) -> None:
    if not is_name(name):
        raise ProxyError(f"{what} must be 1 to {MAX_NAME_LENGTH} characters of text")
