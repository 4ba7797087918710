"""Settings come from flags, then `MCP_AUDIT_*` variables. An unknown one stops start-up."""

import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from platformdirs import user_data_path

from mcp_audit_proxy.errors import ProxyError

PREFIX = "MCP_AUDIT_"
NAMESPACE_VARIABLE = "MCP_AUDIT_NAMESPACE"
TOKEN_VARIABLE = "MCP_AUDIT_TOKEN"
URL_VARIABLE = "MCP_AUDIT_URL"

# Kubernetes defines such variables for every Service, and ours is likely named mcp-audit-something.
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)=.*|.*_PORT=(tcp|udp)://.*")

Count = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0)]


class UpstreamSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    url: str | None = None
    headers: dict[str, str] = {}
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    isolation: Literal["namespace", "session"] = "namespace"
    timeout_seconds: Seconds | None = None
    primary: bool = False


class Settings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    home: Path = field(default_factory=lambda: user_data_path("mcp-audit-proxy", appauthor=False))
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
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


def load_settings(environment: Mapping[str, str], flags: Mapping[str, Any]) -> Settings:
    """A flag that is None or empty was not given."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    return _convert(_from_environment(environment) | given, "command line")


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    known = {PREFIX + item.name.upper(): item for item in msgspec.structs.fields(Settings) if item.name != "upstreams"}
    others = (NAMESPACE_VARIABLE, TOKEN_VARIABLE, URL_VARIABLE)
    found: dict[str, Any] = {}
    for name, text in environment.items():
        if not name.startswith(PREFIX) or name in others or _SERVICE_LINK.match(f"{name}={text}"):
            continue
        if name not in known:
            raise ProxyError(f"unknown setting {name}", did_you_mean(name, [*known, *others]))
        if text := text.strip():
            item = known[name]
            value = text.replace(",", " ").split() if item.type == list[str] else text
            found[item.name] = text.lower() if item.name.startswith("log_") else value
            _convert({item.name: found[item.name]}, name)
    return found


def _convert(values: Mapping[str, Any], source: str) -> Settings:
    try:
        return msgspec.convert(values, Settings, strict=False, dec_hook=_path)
    except msgspec.ValidationError as error:
        raise ProxyError(f"{source}: {error}".replace("`$.", "`")) from None


def _path(_: type, text: Any) -> Path:
    return Path(text).expanduser().absolute()


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f'did you mean "{close[0]}"?' if close else None
