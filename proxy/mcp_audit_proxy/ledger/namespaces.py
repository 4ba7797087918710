"""Each namespace has a key of its own, stored with its name under the wrapping key."""

import difflib
import os
from collections.abc import Collection, Mapping
from typing import Any

from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.cipher import KEY_BYTES, Cipher, Namespace
from mcp_audit_proxy.ledger.group import Change
from mcp_audit_proxy.ledger.keys import Keys
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.plugin import Reader

MAX_NAME_LENGTH = 200
SYSTEM = ""


def new_namespace(wrapping: Cipher, name: str) -> tuple[Namespace, bytes]:
    """Return a namespace and its sealed form."""
    namespace_id = os.urandom(8).hex() if name else SYSTEM
    key = os.urandom(KEY_BYTES)
    return Namespace(namespace_id, name, key), wrapping.seal(key + name.encode(), namespace_id.encode())


def _unseal(keys: Keys, namespace_id: str, sealed: object) -> bytes:
    try:
        return keys.wrapper_of(sealed).unseal(sealed, str(namespace_id).encode())
    except Tampered:
        raise Tampered(f'the key of namespace "{namespace_id}" is missing or was altered') from None


def rewrap(keys: Keys, namespace_id: str, sealed: object) -> bytes:
    return keys.wrapping[-1].seal(_unseal(keys, namespace_id, sealed), namespace_id.encode())


def unwrap(keys: Keys, namespace_id: str, sealed: object) -> Namespace:
    plain = _unseal(keys, namespace_id, sealed)
    return Namespace(namespace_id, plain[KEY_BYTES:].decode(), plain[:KEY_BYTES])


async def load_namespace(reader: Reader, keys: Keys, namespace_id: str) -> Namespace:
    return unwrap(keys, namespace_id, await _sealed(reader, namespace_id))


async def load_system(reader: Reader, keys: Keys) -> Namespace:
    try:
        return await load_namespace(reader, keys, SYSTEM)
    except Tampered:
        # The likelier cause is the wrong keys, which the head then shows.
        await proofs.stored_checkpoint(reader, keys)
        raise


async def _sealed(reader: Reader, namespace_id: str) -> object:
    rows = await reader.fetch("SELECT sealed FROM namespaces WHERE id = ?", namespace_id)
    return rows[0][0] if rows else None


class Namespaces:
    def __init__(self, reader: Reader, keys: Keys, system: Namespace) -> None:
        self._reader = reader
        self._keys = keys
        self.system = system
        self._by_id = {SYSTEM: system}
        self._gone: set[str] = set()

    @property
    def remembered(self) -> Collection[str]:
        return self._by_id.keys()

    async def get(self, namespace_id: str, reader: Reader | None = None) -> Namespace:
        if namespace_id not in self._by_id:
            self._by_id[namespace_id] = await load_namespace(reader or self._reader, self._keys, namespace_id)
        return self._by_id[namespace_id]

    async def name_of(self, namespace_id: str) -> str | None:
        """None if it has been erased."""
        if namespace_id not in self._by_id and (namespace_id in self._gone or await self.missing([namespace_id])):
            return None
        return (await self.get(namespace_id)).name

    async def missing(self, ids: Collection[str]) -> set[str]:
        rows = await self._reader.fetch("SELECT id FROM namespaces WHERE id {one_of}", list(ids))
        for namespace_id in (gone := set(ids) - {namespace_id for (namespace_id,) in rows}):
            self.forget(namespace_id)
        return gone

    def forget(self, namespace_id: str) -> None:
        self._by_id.pop(namespace_id, None)
        self._gone.add(namespace_id)

    async def named(self, name: str) -> Namespace:
        if not (found := await self.find(name)):
            close = difflib.get_close_matches(name, [one.name for one in await self.all()], 1, 0.5)
            hint = f"did you mean {close[0]!r}?" if close else "`mcp-audit-proxy log` and `token list` show them"
            raise ProxyError(f'there is no namespace "{name}"', hint)
        return found

    async def find(self, name: str, reader: Reader | None = None) -> Namespace | None:
        query = "SELECT id, sealed FROM namespaces WHERE lookup = ? AND id <> ''"
        for namespace_id, sealed in await (reader or self._reader).fetch(query, self.system.blind(name)):
            namespace = unwrap(self._keys, namespace_id, sealed)
            if namespace.name != name:
                raise Tampered("the table of namespaces was altered")
            return namespace
        return None

    async def all(self) -> list[Namespace]:
        rows = await self._reader.fetch("SELECT id, sealed FROM namespaces WHERE id <> ''")
        return [unwrap(self._keys, *row) for row in rows]

    async def ensure(self, change: Change, name: str, actor: Mapping[str, Any]) -> Namespace:
        """Return the namespace of this name, making it a part of `change` if it is new."""
        check_name(name, "a namespace")
        if found := await self.find(name, change):
            return found
        namespace, sealed = new_namespace(self._keys.wrapper_of(await _sealed(change, SYSTEM)), name)
        change.insert("namespaces", [(namespace.id, self.system.blind(name), sealed)])
        change.records.append(Record(namespace, "namespace", context=members(actor)))
        return namespace


def is_name(name: str) -> bool:
    # No environment variable can carry a NUL, and no JSON text a lone surrogate.
    return 0 < len(name) <= MAX_NAME_LENGTH and not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name)


def check_name(name: str, what: str) -> None:
    if not is_name(name):
        raise ProxyError(f"{what} must be 1 to {MAX_NAME_LENGTH} characters of text")
