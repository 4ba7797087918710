"""Turns a bearer token into an identity. The revocation of one of our own takes hold within a second."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import structlog
from msgspec import structs

from mcp_audit_proxy.access.declared import is_withdrawn
from mcp_audit_proxy.access.identity import Identity, Standing
from mcp_audit_proxy.access.limits import Limiter
from mcp_audit_proxy.access.tokens import TOKEN_PREFIX, find_token, is_as_recorded, token_hash
from mcp_audit_proxy.ledger.log import Log, namespace_named
from mcp_audit_proxy.ledger.namespaces import MAX_NAME_LENGTH
from mcp_audit_proxy.protocol.frames import FORBIDDEN, INVALID_REQUEST, Refusal
from mcp_audit_proxy.settings import DeclaredToken, Limit
from mcp_audit_proxy.tasks import Tasks

if TYPE_CHECKING:
    from mcp_audit_proxy.access.federation import Federation

logger = structlog.get_logger()

_POLL_SECONDS = 0.25
# With no news of revocations for this long, the store is asked about every request.
_TRUST_SECONDS = 0.9
_MAX_DELEGATED = 10_000
_CHANGES = """
    SELECT (SELECT count(*) FROM tokens WHERE revoked IS NOT NULL),
           (SELECT COALESCE(max(idx), 0) FROM fences)
"""
# Each is a record, made before any of the operator's limits is looked at.
_NEW_USERS = Limit(rate="5000/h")


class Authenticator:
    def __init__(self, log: Log, federation: "Federation | None", declared: Sequence[DeclaredToken]) -> None:
        self._log = log
        self._declared = declared
        self._federation = federation
        self._known: dict[str, Identity] = {}
        self._delegated: OrderedDict[tuple[Identity, str], Identity] = OrderedDict()
        self._limiter = Limiter()
        self._revocations = 0
        self._erasures = 0
        self._polled_at = 0.0
        self._chores = Tasks()
        self._chores.every(_POLL_SECONDS, self._poll)

    async def identify(self, secret: str) -> Identity | None:
        """Raises ProxyError if the store or the token's issuer cannot say."""
        identity = self._known.get(secret)
        if identity is None and self._federation:
            identity = self._federation.remembered(secret) or await self._look_up(secret)
        elif identity is None or time.monotonic() - self._polled_at > _TRUST_SECONDS:
            identity = await self._look_up(secret)
        return identity if identity and not identity.standing.revoked and not identity.standing.expired else None

    async def delegate(self, identity: Identity, user: str) -> Identity:
        """The same caller in the namespace `NAMESPACE/USER`. Raises Refusal or ProxyError."""
        if found := self._delegated.get((identity, user)):
            return found
        if not identity.terms.delegate:
            raise Refusal(FORBIDDEN, "only a token made with --delegate may name a user", 403)
        name = f"{identity.namespace.name}/{user}"
        # An empty name is most likely an expression that failed, and must not fall back to a shared namespace.
        if not user.strip() or "/" in user or not user.isprintable() or len(name) > MAX_NAME_LENGTH:
            raise Refusal(
                INVALID_REQUEST, f"a user's name is text without /, within {MAX_NAME_LENGTH} with its namespace"
            )
        if not (namespace := await self._log.namespaces.find(name)):
            await self._limiter.take(identity.namespace.id, [_NEW_USERS], runs=False)
            namespace = await namespace_named(self._log, name, {"actor": f"token {identity.token_id}"})
        self._delegated[identity, user] = found = structs.replace(
            identity, namespace=namespace, parent=identity.namespace
        )
        if len(self._delegated) > _MAX_DELEGATED:
            self._delegated.popitem(last=False)
        return found

    async def close(self) -> None:
        await self._chores.cancel()
        if self._federation:
            await self._federation.close()

    async def _look_up(self, secret: str) -> Identity | None:
        revocations = self._revocations
        if not (token := await find_token(self._log, hashed := token_hash(secret))):
            # One of ours, however mistyped, is never shown to anyone else.
            ours = secret.startswith(TOKEN_PREFIX)
            return await self._federation.identify(secret) if self._federation and not ours else None
        if token.revoked_us is not None or is_withdrawn(token, self._declared):
            return None
        if secret not in self._known and not await is_as_recorded(self._log, token, hashed):
            logger.error(
                "a token's row is not what its records say", token=token.id, hint="run `mcp-audit-proxy verify`"
            )
            return None
        if revocations != self._revocations:
            # A poll ran between our reading the token and our remembering it; make it look again.
            self._revocations = -1
        scopes, standing = frozenset(token.scopes), Standing(token.expires_us)
        return self._known.setdefault(
            secret, Identity(token.namespace, token.name, token.id, scopes, standing, token.terms)
        )

    async def _forget_erased(self) -> None:
        """An erased namespace takes its tokens' rows with it. A user who comes back is given a new one."""
        known = [
            *self._known.values(),
            *self._delegated.values(),
            *(self._federation.identities() if self._federation else ()),
        ]
        namespaces = self._log.namespaces
        gone = await namespaces.missing({*namespaces.remembered, *(identity.namespace.id for identity in known)})
        for identity in known:
            identity.standing.revoked |= identity.tenant.id in gone
        self._known = {secret: one for secret, one in self._known.items() if one.namespace.id not in gone}
        self._delegated = OrderedDict(
            (key, one) for key, one in self._delegated.items() if one.namespace.id not in gone
        )
        if self._federation:
            self._federation.forget(gone)

    async def _poll(self) -> None:
        started = time.monotonic()
        [(count, erasures)] = await self._log.database.fetch(_CHANGES)
        if erasures != self._erasures:
            await self._forget_erased()
            self._erasures, self._revocations = erasures, -1
        if count != self._revocations:
            rows = await self._log.database.fetch("SELECT id FROM tokens WHERE revoked IS NOT NULL")
            self._revocations = len(rows)
            revoked = {token_id for (token_id,) in rows}
            for secret, identity in list(self._known.items()):
                if identity.token_id in revoked:
                    identity.standing.revoked = True
                    del self._known[secret]
        self._polled_at = started
