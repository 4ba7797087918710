"""Who is looking. The cookie holds their token, sealed, so that a revocation ends the visit on every replica."""

import hmac
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.fronts import http_request
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.ledger.cipher import Cipher

SIGNED_IN_SECONDS = 12 * 3600
# Browsers drop a longer one without a word.
_MAX_COOKIE_BYTES = 4000
_PURPOSE = b"console"

Identify = Callable[[str], Awaitable[Identity | None]]


class Problem(Exception):
    """A page that cannot be shown, and why."""

    def __init__(self, status: int, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.hint = hint


class NotSignedIn(Problem):
    pass


@dataclass(frozen=True)
class Viewer:
    identity: Identity

    @property
    def is_admin(self) -> bool:
        return "admin" in self.identity.scopes

    @property
    def actor(self) -> dict[str, str]:
        """For the record of what they read."""
        who = self.identity
        return {"actor": who.principal + (f" (token {who.token_id})" if who.token_id else ""), "via": "console"}

    def sees(self, namespace: str | None) -> bool:
        own = self.identity.namespace.name
        delegated = self.identity.terms.delegate and (namespace or "").rpartition("/")[0] == own
        return self.is_admin or namespace == own or delegated


def with_key(key: str, operator: Identity, identify: Identify) -> Identify:
    """Also take a key that only this process knows."""

    async def either(secret: str) -> Identity | None:
        return (
            operator if hmac.compare_digest(secret.encode(errors="replace"), key.encode()) else await identify(secret)
        )

    return either


class Door:
    def __init__(self, system: Cipher, identify: Identify) -> None:
        self._system = system
        self._identify = identify

    async def viewer_of(self, request: Request) -> Viewer:
        """Raises NotSignedIn."""
        return await self.admit(http_request.credential(request)[0] or self._remembered(request))

    async def admit(self, secret: str) -> Viewer:
        if not secret or not (identity := await self._identify(secret)):
            raise NotSignedIn(401, "That token is unknown, expired or revoked." if secret else "")
        if not identity.scopes & {"admin", "audit"}:
            raise NotSignedIn(403, "That token has neither the scope admin nor the scope audit.")
        if identity.terms.tools is not None or identity.terms.upstreams is not None:
            raise NotSignedIn(403, "That token is only for some tools or upstreams, and the console shows all.")
        return Viewer(identity)

    def cookie(self, request: Request, secret: str | None) -> str:
        """None signs out. With no Path, it holds for the console alone, under whatever prefix an ingress adds."""
        until = int(time.time()) + SIGNED_IN_SECONDS
        sealed = self._system.seal(f"{until} {secret}".encode(errors="replace"), _PURPOSE)
        value = urlsafe_b64encode(sealed).decode().rstrip("=") if secret else "; Max-Age=0"
        if len(value) > _MAX_COOKIE_BYTES:
            raise NotSignedIn(400, "That token is too long for a browser to keep.")
        secure = request.connection.secure or request.headers.get("Origin", "").startswith("https:")
        return f"{_cookie_name(request)}={value}; HttpOnly; SameSite=Strict{'; Secure' * secure}"

    def _remembered(self, request: Request) -> str:
        with suppress(Tampered, ValueError):
            # `http.cookies` gives up at the first odd cookie, and other programs on this host set theirs too.
            cookies = dict(pair.strip().partition("=")[::2] for pair in request.headers.get("Cookie", "").split(";"))
            sealed = urlsafe_b64decode(cookies.get(_cookie_name(request), "") + "==")
            until, _, secret = self._system.unseal(sealed, _PURPOSE).decode().partition(" ")
            return secret if time.time() < int(until) else ""
        return ""


def _cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, and two consoles on one machine should not sign each other out."""
    port = request.host.rpartition(":")[2]
    return f"mcp_audit_{port}" if port.isascii() and port.isdigit() else "mcp_audit"


def require_own_origin(request: Request) -> None:
    """A page from another port of this host is sent the cookie too, and must not act with it."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site != "same-origin" if site else origin and origin.partition("://")[2] != request.host:
        raise Problem(403, "This form was sent from another site.")


def explained(error: ProxyError, viewer: Viewer | None) -> Problem:
    """An operator's message may name files and hosts, so only an admin is given it."""
    tampered = isinstance(error, Tampered)
    message = "The log was altered." if tampered else "The log cannot be read or written just now."
    detail = "; ".join(filter(None, (str(error), error.hint))) if viewer and viewer.is_admin else "Tell its operator."
    return Problem(500 if tampered else 503, message, detail)
