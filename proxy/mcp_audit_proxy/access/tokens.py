"""Bearer tokens. Only a hash is stored, and each change commits with its record."""

import os
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec

from mcp_audit_proxy.access.identity import SCOPES, Terms
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.ledger.group import Change
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.namespaces import check_name
from mcp_audit_proxy.ledger.record import Record, members

TOKEN_PREFIX = "mcpa_"
_NO_TERMS = Terms()


@dataclass(frozen=True)
class Token:
    id: str
    namespace: Namespace
    name: str
    scopes: tuple[str, ...]
    terms: Terms
    created_us: int
    expires_us: int | None
    revoked_us: int | None

    @property
    def state(self) -> str:
        if self.revoked_us is not None:
            return "revoked"
        return "expired" if self.expires_us is not None and self.expires_us <= time.time() * 1e6 else "active"


def new_secret() -> str:
    return TOKEN_PREFIX + secrets.token_urlsafe(32)


def token_hash(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()


async def create_token(
    log: Log,
    namespace: str,
    name: str,
    scopes: Iterable[str],
    expires_us: int | None,
    actor: Mapping[str, Any],
    terms: Terms = _NO_TERMS,
) -> tuple[Token, str]:
    """Return the token and its secret, which cannot be had again."""
    secret = new_secret()
    return await add_token(log, token_hash(secret), namespace, name, scopes, expires_us, actor, terms), secret


async def add_token(
    log: Log,
    hashed: str,
    namespace: str,
    name: str,
    scopes: Iterable[str],
    expires_us: int | None,
    actor: Mapping[str, Any],
    terms: Terms = _NO_TERMS,
) -> Token:
    check_name(name, "a token's name")
    wanted = set(scopes)
    if not wanted or not wanted <= set(SCOPES):
        raise ProxyError(f'unknown scope "{min(wanted - set(SCOPES), default="")}"', f"choose from {', '.join(SCOPES)}")
    granted = tuple(scope for scope in SCOPES if scope in wanted)
    token_id, now_us = os.urandom(6).hex(), time.time_ns() // 1000
    text = msgspec.json.encode(terms)

    async def create(change: Change) -> Token:
        owner = await log.namespaces.ensure(change, namespace, actor)
        sealed = owner.seal(name.encode(), token_id.encode())
        change.insert(
            "tokens", [(token_id, hashed, owner.id, ",".join(granted), now_us, expires_us, None, text.decode(), sealed)]
        )
        fields = {
            "token": token_id,
            "hash": hashed,
            "scopes": granted,
            "created": now_us,
            "expires": expires_us,
            "terms": text,
        }
        change.records.append(Record(owner, "token", members(fields), members({"name": name, **actor})))
        return Token(token_id, owner, name, granted, terms, now_us, expires_us, None)

    return await log.ledger.transact(create)


async def revoke_token(log: Log, token_id: str, actor: Mapping[str, Any]) -> bool:
    """Return False if the token had already been revoked."""

    async def revoke(change: Change) -> bool:
        rows = await change.fetch("SELECT ns, revoked FROM tokens WHERE id = ?", token_id)
        if not rows:
            raise ProxyError("no token has that id", "`mcp-audit-proxy token list` shows the ids")
        [(ns, revoked_us)] = rows
        if revoked_us is None:
            now_us = time.time_ns() // 1000
            # Also in a namespace that is being erased.
            change.erases = True
            change.execute("UPDATE tokens SET revoked = ? WHERE id = ?", now_us, token_id)
            fields = members({"token": token_id, "revoked": now_us})
            change.records.append(Record(await log.namespaces.get(ns), "revocation", fields, members(actor)))
        return revoked_us is None

    return await log.ledger.transact(revoke)


async def list_tokens(log: Log, only: Namespace | None = None) -> list[Token]:
    return await (_select(log, "WHERE ns = ? ORDER BY created", only.id) if only else _select(log, "ORDER BY created"))


async def find_token(log: Log, hashed: str) -> Token | None:
    return next(iter(await _select(log, "WHERE hash = ?", hashed)), None)


async def is_as_recorded(log: Log, token: Token, hashed: str) -> bool:
    """Whether the log says what its row says: that it was made with these rights, and has not been revoked."""
    ns, row = token.namespace.id, (hashed, list(token.scopes), token.expires_us, token.terms)
    made = [
        (leaf["hash"], leaf["scopes"], leaf["expires"], msgspec.convert(leaf["terms"], Terms))
        for leaf in await log.vouched("token", ns, token=token.id)
    ]
    return row in made and not await log.vouched("revocation", ns, token=token.id)


async def _select(log: Log, clause: str, *params: str) -> list[Token]:
    query = f"SELECT id, ns, sealed, scopes, terms, created, expires, revoked FROM tokens {clause}"
    tokens = []
    for token_id, ns, sealed, scopes, terms, *times in await log.database.fetch(query, *params):
        namespace = await log.namespaces.get(ns)
        name = namespace.unseal(sealed, token_id.encode()).decode()
        tokens.append(
            Token(token_id, namespace, name, tuple(scopes.split(",")), msgspec.json.decode(terms, type=Terms), *times)
        )
    return tokens
