"""A caller whose credential has been checked."""

import time

from mcp_audit_proxy.ledger.cipher import Namespace

SCOPES = ("call", "memory", "audit", "erase", "admin")
DEFAULT_SCOPES = ("call", "memory")


class Identity:
    __slots__ = ("expires_us", "namespace", "principal", "revoked", "scopes", "token_id")

    def __init__(
        self, namespace: Namespace, principal: str, token_id: str | None, scopes: frozenset[str], expires_us: int | None
    ) -> None:
        self.namespace = namespace
        self.principal = principal
        self.token_id = token_id
        self.scopes = scopes
        self.expires_us = expires_us
        self.revoked = False

    @property
    def valid(self) -> bool:
        return not self.revoked and (self.expires_us is None or time.time() * 1e6 < self.expires_us)
