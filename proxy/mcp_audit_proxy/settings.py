"""Every setting, with its default. `config` fills these from flags, variables and files."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from platformdirs import user_data_path

PREFIX = "MCP_AUDIT_"
NAMESPACE_VARIABLE = "MCP_AUDIT_NAMESPACE"
TOKEN_VARIABLE = "MCP_AUDIT_TOKEN"
URL_VARIABLE = "MCP_AUDIT_URL"
CONFIG_VARIABLE = "MCP_AUDIT_CONFIG"
HTTP_SOURCES = "memory.sources"
"""The upstream that HTTP sources are called as. No other can have a dot in its name."""

_RATE = re.compile(r"([1-9]\d{0,11}) *(?:/|per) *([1-9]\d{0,5})? *(s|m|h|d|(?:sec|second|min|minute|hour|day)s?)")

Count = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0)]
Authority = Annotated[float, Meta(ge=0, le=1)]


class OAuthSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    scopes: list[str] | None = None
    redirect_uri: str | None = None


class ToolSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    bind: str | None = None
    payloads: Literal["full", "digest"] | None = None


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
    pin: bool = False
    forward_token: bool = False
    send_namespace: Literal["name", "opaque", "off"] = "name"
    payloads: Literal["full", "digest"] = "full"
    tools: dict[str, ToolSettings] = {}


class OidcSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    issuer: str = ""
    audience: str | tuple[str, ...] = ""
    algorithms: list[str] = field(default_factory=lambda: ["RS256", "PS256", "ES256", "EdDSA"])
    namespace_claim: str = "sub"
    namespace_prefix: str = "oidc:"
    scopes_claim: str | None = None
    scope_prefix: str = ""
    jwks_url: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    introspection_url: str | None = None
    recheck_seconds: Seconds = 60
    authority: Authority = 1
    former_issuers: list[str] = []
    ca_file: Path | None = None
    allow_insecure_http: bool = False


class GitHubSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    users: list[str] = []
    organizations: list[str] = []
    api_url: str = "https://api.github.com"
    recheck_seconds: Seconds = 300
    authority: Authority = 1
    ca_file: Path | None = None


class Predicate(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    values: Literal["one", "several"] | None = None
    type: Literal["string", "number", "boolean"] | None = None
    echo_guard: bool = True
    description: str | None = None


class MemorySettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    embeddings: Literal["auto", "local", "bedrock", "off"] = "auto"
    model: str | None = None
    pgvector: bool = False
    language: str = "english"
    cache_bytes: Count = 512 << 20
    strict_predicates: bool = False
    predicates: dict[str, Predicate] = {}


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens."""

    input: Annotated[float, Meta(ge=0, le=10_000)]
    output: Annotated[float, Meta(ge=0, le=10_000)]
    long_prompt_tokens: Annotated[int, Meta(ge=0)] = 0
    long_prompt_times: Annotated[float, Meta(ge=1, le=100)] = 1
    """What both are multiplied by for a prompt that is longer than that."""


_PRICES = {
    "claude-haiku-5-5": Price(0.1, 0.5, 100_000, 5),
    "claude-haiku-4-5": Price(1, 5),
    "claude-sonnet-5-5": Price(2, 10),
}


class ModelSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    api_key: str = ""
    name: str = "claude-haiku-5-5"
    base_url: str = "https://api.anthropic.com"
    timeout_seconds: Annotated[float, Meta(gt=0, le=600)] = 60
    daily_budget_usd: Annotated[float, Meta(ge=0, le=1e6)] = 1
    total_daily_budget_usd: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    extract: bool = True
    prices: dict[str, Price] = {}

    @property
    def total_budget_usd(self) -> float:
        return 25 * self.daily_budget_usd if self.total_daily_budget_usd is None else self.total_daily_budget_usd

    @property
    def price(self) -> Price | None:
        return self.prices.get(self.name) or _PRICES.get(self.name)


class SourceSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    upstream: str | None = None
    tool: str | None = None
    url: str | None = None
    graphql: str | None = None
    headers: dict[str, str] = {}
    arguments: dict[str, Any] = {}
    key_pattern: str = r"[\w:@+-][\w .:@+-]*(/[\w:@+-][\w .:@+-]*)*"
    version: str | None = None
    value: str | None = None
    window_seconds: Annotated[float, Meta(ge=0)] = 300
    min_window_seconds: Annotated[float, Meta(ge=0)] | None = None
    max_window_seconds: Annotated[float, Meta(ge=0)] | None = None

    def filled(self, key: str) -> Any:
        """The arguments, with `key` in each text that has a place for it."""

        def fill(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: fill(inner) for name, inner in value.items()}
            if isinstance(value, list):
                return [fill(inner) for inner in value]
            return value.replace("{key}", key) if isinstance(value, str) else value

        return fill(self.arguments)

    @property
    def window_range(self) -> tuple[float, float]:
        least, most = self.min_window_seconds, self.max_window_seconds
        return self.window_seconds / 8 if least is None else least, self.window_seconds * 8 if most is None else most


class WitnessSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    url: str
    key: str
    monitor_url: str | None = None


class AnchorSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    every_seconds: Annotated[float, Meta(ge=1)] = 3600
    s3_bucket: str | None = None
    s3_prefix: str = "mcp-audit"
    s3_endpoint_url: str | None = None
    s3_region: str | None = None
    s3_retention_days: Annotated[int, Meta(ge=1, le=36_500)] = 2557
    s3_unlocked: bool = False
    timestamp_url: str | None = None
    timestamp_ca_file: Path | None = None
    witnesses: list[WitnessSettings] = []

    @property
    def configured(self) -> bool:
        return bool(self.s3_bucket or self.timestamp_url or self.witnesses)


class DeclaredToken(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    namespace: str
    secret: str
    name: str | None = None
    scopes: list[str] = field(default_factory=lambda: ["call", "memory"])
    tools: Annotated[list[str], Meta(min_length=1)] | None = None
    delegate: bool = False


class Rule(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    namespace: str = "*"
    upstream: str = "*"
    allow: list[str] = field(default_factory=lambda: ["*"])
    deny: list[str] = []


class Limit(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    namespace: str = "*"
    upstream: str = "*"
    tool: str = "*"
    rate: str | None = None
    concurrency: Count | None = None

    def calls_per_period(self) -> tuple[int, int]:
        """The rate as calls and seconds. Raises ValueError."""
        if not (found := _RATE.fullmatch((self.rate or "1/s").strip().lower())):
            raise ValueError(self.rate)
        return int(found[1]), int(found[2] or 1) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[found[3][0]]


class Settings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    home: Path = field(default_factory=lambda: user_data_path("mcp-audit-proxy", appauthor=False))
    database_url: str | None = None
    database_schema: str = "mcp_audit"
    failover_seconds: Annotated[float, Meta(ge=1, le=3600)] = 20
    require_log: bool = False
    keys_dir: Path | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    admin_port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    console: bool = True
    ready_needs_primary: bool = False
    mcp_path: str = "/mcp"
    pass_paths: list[str] = []
    public_url: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []
    max_frame_bytes: Annotated[int, Meta(ge=1024, le=512 << 20)] = 32 << 20
    max_buffered_bytes: Count = 256 << 20
    max_calls: Count = 10_000
    max_children: Count = 32
    child_idle_seconds: Seconds = 900
    drain_seconds: Seconds = 20
    reserve_bytes: Annotated[int, Meta(ge=0)] = 128 << 20
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "text", "json"] = "auto"
    oidc: OidcSettings | None = None
    github: GitHubSettings | None = None
    memory: MemorySettings = MemorySettings()
    model: ModelSettings | None = None
    sources: dict[str, SourceSettings] = {}
    anchors: AnchorSettings = field(default_factory=AnchorSettings)
    retention_days: Annotated[float, Meta(gt=0, le=36_500)] | None = None
    tokens: list[DeclaredToken] = []
    policy: list[Rule] = []
    limits: list[Limit] = []
    upstreams: dict[str, UpstreamSettings] = {}

    @property
    def buffer_bytes(self) -> int:
        return max(self.max_buffered_bytes, 2 * self.max_frame_bytes)

    @property
    def keys_folder(self) -> Path:
        return self.keys_dir or self.home / "keys"

    @property
    def stall_seconds(self) -> float:
        """How long a replica may hold a lock, or the database be silent, before it is given up on."""
        return self.failover_seconds / 4
