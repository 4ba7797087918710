"""A caller whose credential has been checked."""

import time
from collections.abc import Callable

from msgspec import Struct

from mcp_audit_proxy.ledger.cipher import Namespace

SCOPES = ("call", "memory", "audit", "erase", "admin", "metrics")
DEFAULT_SCOPES = ("call", "memory")


class Terms(Struct, frozen=True, omit_defaults=True):
    """What a token was made with, beyond its scopes. Tools and upstreams are patterns, and None allows all."""

    tools: tuple[str, ...] | None = None
    upstreams: tuple[str, ...] | None = None
    delegate: bool = False
    authority_percent: int = 100
    """The most authority that its memories and facts can have. A leaf holds only integers."""
    declared: bool = False
    """Whether it comes from the settings."""

    @property
    def summary(self) -> str | None:
        named = {"tools": self.tools, "upstreams": self.upstreams}
        limited = [f"{name} {','.join(patterns)}" for name, patterns in named.items() if patterns]
        limited += [f"authority {self.authority_percent / 100:g}"] * (self.authority_percent < 100)
        return "; ".join([*limited, *["delegate"] * self.delegate, *["from the settings"] * self.declared]) or None


class Standing(Struct):
    """Whether a credential still holds. Identities that come from one credential share this."""

    expires_us: int | None = None
    revoked: bool = False
    recheck: Callable[[], None] | None = None
    """For a credential that only its issuer can vouch for: asks again, if that is due."""
    spared_until: float = 0.0
    """On the monotonic clock. Its streams are not cut while a call of its own is revoking it."""

    @property
    def expired(self) -> bool:
        return self.expires_us is not None and time.time() * 1e6 >= self.expires_us


class Identity(Struct, eq=False):
    namespace: Namespace
    principal: str
    token_id: str | None
    scopes: frozenset[str]
    standing: Standing
    terms: Terms = Terms()
    parent: Namespace | None = None
    """The token's own namespace, if it has picked one below that."""
    bearer: str | None = None
    """The token, if it is an outside issuer's and so could mean something to an upstream."""

    @property
    def tenant(self) -> Namespace:
        """Whom limits are counted against, so that a delegate gains nothing by picking more users."""
        return self.parent or self.namespace

    def __repr__(self) -> str:
        return f"Identity({self.namespace.id}, {self.token_id})"
