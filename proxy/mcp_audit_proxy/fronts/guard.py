"""Origin and Host checks, which keep a web page from reaching the proxy through a browser."""

import functools
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.gateway.client import Headers
from mcp_audit_proxy.hosts import is_address, is_loopback
from mcp_audit_proxy.settings import Settings

METHODS = "GET, POST, DELETE"


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._hosts = [
            host.lower()
            for host in (*settings.allowed_hosts, settings.host, _hostname(settings.public_url or ""))
            if host
        ]
        self._origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]
        self.objection = functools.lru_cache(maxsize=256)(self._objection)

    def _objection(self, host: str | None, origin: str | None) -> tuple[str, str] | None:
        """Which check fails, and what to tell the client."""
        if host is not None and not self._host_allowed(host.lower()):
            return "host", "this Host is not allowed; add it to allowed_hosts (--allowed-host)"
        if origin is not None and not self._origin_allowed(origin.lower()):
            return "origin", "this Origin is not allowed; add it to allowed_origins (--allowed-origin)"
        return None

    def _host_allowed(self, host: str) -> bool:
        name = _hostname(f"//{host}")
        # Rebinding needs a name, so an address is always safe.
        return (
            name == "localhost"
            or is_address(name)
            or any(fnmatchcase(name, allowed) or fnmatchcase(host, allowed) for allowed in self._hosts)
        )

    def _origin_allowed(self, origin: str) -> bool:
        return is_loopback(_hostname(origin)) or any(fnmatchcase(origin, allowed) for allowed in self._origins)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def cross_origin(origin: str, request: Request) -> Headers:
    """The headers that let a page from an allowed origin read the answer."""
    headers = [
        ("Access-Control-Allow-Origin", origin),
        ("Access-Control-Expose-Headers", "Mcp-Session-Id, X-Audit-Call-Id, WWW-Authenticate, Retry-After"),
        ("Vary", "Origin"),
    ]
    if request.method == "OPTIONS":
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers += [("Access-Control-Allow-Methods", METHODS), ("Access-Control-Allow-Headers", asked)]
    return headers
