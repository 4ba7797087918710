"""The servers in an MCP client's own JSON file, read as upstreams."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcp_audit_proxy.config.jsonc import Document
from mcp_audit_proxy.config.shapes import did_you_mean, fold, known_keys
from mcp_audit_proxy.config.variables import Variables
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.protocol.frames import fields
from mcp_audit_proxy.settings import UpstreamSettings

TRANSPORTS = {"http": "http", "streamablehttp": "http", "sse": "sse"}
"""By the folded `type` of a remote server."""

_SECTIONS = ("mcpServers", "servers")
_CLIENTS_KEYS = ("type", "envFile", "serverUrl", "tools", "disabledTools", "disabled", "enabled")
# These say how a client shows a server or asks before a call, which is still the client's business.
_NOT_OURS = ("autoApprove", "alwaysAllow", "description", "name", "gallery", "version", "dev", "timeout", "trust")


def sections(document: Document, *, projects: bool = False) -> list[tuple[str, ...]]:
    """The places of the tables of servers. Claude Code also keeps one for each of its `projects`."""
    top = fields(document.value)
    parents: dict[tuple[str, ...], object] = {(): top, ("mcp",): top.get("mcp")}
    if projects:
        parents |= {("projects", path): project for path, project in fields(top.get("projects")).items()}
    wanted = set(map(fold, (*_SECTIONS, "mcp.servers")))
    found = [
        (*place, key)
        for place, parent in parents.items()
        for key, servers in fields(parent).items()
        if fold(key) in wanted and isinstance(servers, dict)
    ]
    for place in found:
        document.require_unique(place)
    return found


def no_sections(document: object) -> ProxyError:
    guesses = ((key, did_you_mean(key, _SECTIONS)) for key in fields(document))
    key, hint = next((guess for guess in guesses if guess[1]), (None, None))
    return ProxyError(f'unknown setting "{key}"' if key else 'there is no table "mcpServers" or "servers"', hint)


def is_disabled(entry: Mapping[str, Any]) -> bool:
    return entry.get("disabled") is True or entry.get("enabled") is False


def as_upstream(written: object, place: str, variables: Variables, folder: Path) -> dict[str, Any] | None:
    """Return the entry in our own words, or None if it is switched off."""
    if not isinstance(written, dict):
        raise ProxyError(f'"{place}" must be an object')
    names = (*UpstreamSettings.__struct_fields__, *_CLIENTS_KEYS, *_NOT_OURS)
    entry = known_keys({k: v for k, v in written.items() if not k.startswith(("//", "_", "$"))}, names, f"{place}.")
    if is_disabled(entry):
        return None
    entry = variables.expand({key: value for key, value in entry.items() if key not in _NOT_OURS}, place)
    theirs = {key: entry.pop(key) for key in _CLIENTS_KEYS if key in entry}
    kind = fold(str(theirs.get("type") or entry.pop("transport", "auto")))
    if kind in TRANSPORTS:
        entry["transport"] = TRANSPORTS[kind]
    elif kind not in ("stdio", "local", "auto"):
        raise ProxyError(f'"{place}.type" cannot be "{kind}"', "choose from stdio, http, sse")
    for key, ours in (("serverUrl", "url"), ("tools", "allow"), ("disabledTools", "deny")):
        if key in theirs:
            # A table of `tools` is ours, and a list of them is a client's.
            entry[key if isinstance(theirs[key], dict) else ours] = theirs[key]
    if theirs.get("envFile"):
        entry["env"] = {
            **_env_file(folder / Path(str(theirs["envFile"])).expanduser(), place),
            **fields(entry.get("env")),
        }
    return dict(entry)


def _env_file(path: Path, place: str) -> Mapping[str, str | None]:
    from dotenv import dotenv_values

    if not path.is_file():
        raise ProxyError(f'"{place}.envFile": there is no file {path}')
    return dotenv_values(path, interpolate=False, encoding="utf-8-sig")
