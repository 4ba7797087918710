"""Every setting, with its default. `config` fills these from flags, variables and files."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from platformdirs import user_data_path

PREFIX = "MCP_AUDIT_"
NAMESPACE_VARIABLE = "MCP_AUDIT_NAMESPACE"
TOKEN_VARIABLE = "MCP_AUDIT_TOKEN"
URL_VARIABLE = "MCP_AUDIT_URL"
CONFIG_VARIABLE = "MCP_AUDIT_CONFIG"

Count = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0)]


class OAuthSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    scopes: list[str] | None = None
    redirect_uri: str | None = None


class UpstreamSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    url: str | None = None
    transport: Literal["auto", "http", "sse"] = "auto"
    headers: dict[str, str] = {}
    oauth: OAuthSettings | None = None
    ca_file: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    isolation: Literal["namespace", "session"] = "namespace"
    timeout_seconds: Seconds | None = None
    primary: bool = False
    allow: list[str] = field(default_factory=lambda: ["*"])
    deny: list[str] = []


class Settings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    home: Path = field(default_factory=lambda: user_data_path("mcp-audit-proxy", appauthor=False))
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []
    max_frame_bytes: Annotated[int, Meta(ge=1024, le=512 << 20)] = 32 << 20
    max_calls: Count = 10_000
    max_children: Count = 32
    child_idle_seconds: Seconds = 900
    drain_seconds: Seconds = 20
    reserve_bytes: Annotated[int, Meta(ge=0)] = 128 << 20
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "text", "json"] = "auto"
    upstreams: dict[str, UpstreamSettings] = {}
