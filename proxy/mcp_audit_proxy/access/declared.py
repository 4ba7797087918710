"""Tokens that the settings declare, for a proxy that must be usable as it starts. Each is made at most once, ever."""

from collections.abc import Iterable

import structlog

from mcp_audit_proxy.access.identity import Terms
from mcp_audit_proxy.access.tokens import Token, add_token, find_token, list_tokens, revoke_token, token_hash
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.settings import DeclaredToken
from mcp_audit_proxy.store.database import Rejected

logger = structlog.get_logger()

_ACTOR = {"actor": "the setting tokens"}


async def declare_tokens(log: Log, declared: Iterable[DeclaredToken]) -> None:
    """Raises ProxyError."""
    for one in declared:
        name, hashed = one.name or one.namespace, token_hash(one.secret.strip())
        terms = Terms(None if one.tools is None else tuple(one.tools), delegate=one.delegate, declared=True)
        token = await find_token(log, hashed) or await _make(log, one, name, hashed, terms)
        if not token or token.state != "active":
            logger.warning("a token in the settings was revoked or erased; give it a new secret", name=name)
            continue
        made = (token.namespace.name, token.name, set(token.scopes), token.terms)
        if made != (one.namespace, name, set(one.scopes), terms):
            hint = "a token's rights never change, so give it a new secret"
            raise ProxyError(f'the secret of the token "{name}" is that of token {token.id}, which differs', hint)
        # It takes the place of those that were declared under its name before it.
        for other in await list_tokens(log, token.namespace):
            if other.id == token.id:
                break
            if other.terms.declared and other.name == name and other.state == "active":
                await revoke_token(log, other.id, _ACTOR)


def is_withdrawn(token: Token, declared: Iterable[DeclaredToken]) -> bool:
    """By name, so that a replica which is yet to be restarted takes the secret that has replaced its own."""
    named = (token.namespace.name, token.name)
    return token.terms.declared and all((one.namespace, one.name or one.namespace) != named for one in declared)


async def _make(log: Log, one: DeclaredToken, name: str, hashed: str, terms: Terms) -> Token | None:
    """An erasure takes a token's row, and leaves its hash in the log."""
    if not await log.vouched("token", None, hash=hashed):
        try:
            return await add_token(log, hashed, one.namespace, name, one.scopes, None, _ACTOR, terms)
        except Rejected:
            # Unless another replica was quicker.
            if not await find_token(log, hashed):
                raise
    return await find_token(log, hashed)
