"""What a client is told about how to get a token (RFC 6750 and RFC 9728).

Metadata is served only when an issuer is set, because some clients ignore a static header once OAuth is advertised.
"""

from collections.abc import Collection, Mapping
from typing import Any

import orjson

from mcp_audit_proxy import __version__
from mcp_audit_proxy.access.identity import DEFAULT_SCOPES
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.gateway.client import JSON, Answer
from mcp_audit_proxy.settings import Settings

A2A_PATH, CARD_PATH = "/a2a", "/.well-known/agent-card.json"
METADATA_PATH = "/.well-known/oauth-protected-resource"


class Challenges:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._oidc = oidc = settings.oidc
        # Only scopes that a client can ask the issuer for are worth naming.
        self._prefix = oidc.scope_prefix if oidc and oidc.scopes_claim in ("scope", "scp") else None

    def metadata(self, request: Request) -> Answer | None:
        if not self._oidc:
            return None
        path = request.path.removeprefix(METADATA_PATH) or self._settings.mcp_path
        document = {
            "resource": self._base(request) + path,
            "authorization_servers": [self._oidc.issuer],
            "bearer_methods_supported": ["header"],
        }
        if self._prefix is not None:
            document["scopes_supported"] = [self._prefix + scope for scope in DEFAULT_SCOPES]
        return Answer(200, orjson.dumps(document), [JSON])

    def agent_card(self, request: Request, own: Mapping[str, Any]) -> Answer:
        interface = {"url": self._base(request) + A2A_PATH, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        card = {
            **own,
            "version": __version__,
            "supportedInterfaces": [interface],
            "capabilities": {"streaming": False, "pushNotifications": False},
            "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
            "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
        }
        return Answer(200, orjson.dumps(card), [JSON])

    def header(
        self, request: Request, error: str | None, lacking: str | None = None, held: Collection[str] = ()
    ) -> tuple[str, str]:
        values = {"realm": "mcp-audit-proxy", "error": error, "scope": lacking}
        if self._prefix is not None:
            # A client asks for exactly these next, and would lose any that it holds and is not told.
            wanted = sorted({lacking, *held}) if lacking else DEFAULT_SCOPES
            values["scope"] = " ".join(self._prefix + scope for scope in wanted)
        if self._oidc:
            values["resource_metadata"] = self._base(request) + METADATA_PATH + request.path.rstrip("/")
        quoted = {name: value.replace("\\", "%5C").replace('"', "%22") for name, value in values.items() if value}
        return "WWW-Authenticate", "Bearer " + ", ".join(f'{name}="{value}"' for name, value in quoted.items())

    def _base(self, request: Request) -> str:
        secure = self._settings.tls_cert or request.headers.get("X-Forwarded-Proto") == "https"
        return (self._settings.public_url or f"{'https' if secure else 'http'}://{request.host}").rstrip("/")
