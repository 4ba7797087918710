"""Turns a bearer token into an identity. A revocation takes hold within a second.

Strangers are counted rather than recorded one by one, so that they cannot fill the disk.
"""

import time
from collections import Counter

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.access.tokens import find_token, token_hash
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.ledger.record import Record, members
from mcp_audit_proxy.tasks import Tasks

_POLL_SECONDS = 0.25
# With no news of revocations for this long, the store is asked about every request.
_TRUST_SECONDS = 0.9
_TALLY_SECONDS = 60


class Authenticator:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._known: dict[str, Identity] = {}
        self._revocations = 0
        self._polled_at = 0.0
        self._turned_away: Counter[str] = Counter()
        self._next_tally = 0.0
        self._chores = Tasks()
        self._chores.every(_POLL_SECONDS, self._poll)
        self._chores.every(_POLL_SECONDS, self._tally_if_due)

    async def identify(self, secret: str) -> Identity | None:
        """Raises ProxyError if the store cannot say."""
        identity = self._known.get(secret)
        if identity is None or time.monotonic() - self._polled_at > _TRUST_SECONDS:
            revocations = self._revocations
            token = await find_token(self._log, token_hash(secret))
            if token is None or token.revoked_us is not None:
                return None
            found = Identity(token.namespace, token.name, token.id, frozenset(token.scopes), token.expires_us)
            identity = self._known.setdefault(secret, found)
            if revocations != self._revocations:
                # A poll ran between our reading the token and our remembering it; make it look again.
                self._revocations = -1
        return identity if identity.valid else None

    def turn_away(self, reason: str) -> None:
        """Count a request that was refused before anyone was identified."""
        self._turned_away[reason] += 1

    async def close(self) -> None:
        await self._chores.cancel()
        self._tally()

    async def _poll(self) -> None:
        started = time.monotonic()
        [(count,)] = await self._log.database.fetch("SELECT count(*) FROM tokens WHERE revoked IS NOT NULL")
        if count != self._revocations:
            rows = await self._log.database.fetch("SELECT id FROM tokens WHERE revoked IS NOT NULL")
            self._revocations = len(rows)
            revoked = {token_id for (token_id,) in rows}
            for secret, identity in list(self._known.items()):
                if identity.token_id in revoked:
                    identity.revoked = True
                    del self._known[secret]
        self._polled_at = started

    async def _tally_if_due(self) -> None:
        if self._turned_away and time.monotonic() >= self._next_tally:
            self._next_tally = time.monotonic() + _TALLY_SECONDS
            self._tally()

    def _tally(self) -> None:
        if self._turned_away:
            self._log.ledger.owe(Record(self._log.namespaces.system, "tally", members({"counts": self._turned_away})))
            self._turned_away.clear()
