"""Settings come from flags, then `MCP_AUDIT_*` variables, then a file. An unknown one stops start-up."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from mcp_audit_proxy.config import client_file
from mcp_audit_proxy.config.checks import check_settings
from mcp_audit_proxy.config.jsonc import Document
from mcp_audit_proxy.config.shapes import did_you_mean, fit, known_keys, upstream_name
from mcp_audit_proxy.config.variables import Variables
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.protocol.headers import HEADER_NAME
from mcp_audit_proxy.settings import (
    CONFIG_VARIABLE,
    NAMESPACE_VARIABLE,
    PREFIX,
    TOKEN_VARIABLE,
    URL_VARIABLE,
    AnchorSettings,
    GitHubSettings,
    MemorySettings,
    ModelSettings,
    OidcSettings,
    Settings,
    UpstreamSettings,
)

# Kubernetes defines such variables for every Service, and ours is likely named mcp-audit-something.
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP)\w*)=.*|.*_PORT=(tcp|udp)://.*")
_NOT_SETTINGS = (NAMESPACE_VARIABLE, TOKEN_VARIABLE, URL_VARIABLE, CONFIG_VARIABLE)
_FOR_SERVE = ("oidc", "github", "tokens")
_SECTIONS: dict[str, Any] = {
    "oidc": OidcSettings,
    "github": GitHubSettings,
    "memory": MemorySettings,
    "model": ModelSettings,
    "anchors": AnchorSettings,
}
_TABLES = (*_SECTIONS, "tokens", "policy", "limits", "sources", "upstreams")
_PASTED = {"```": "a Markdown fence", "\u00a0": "a non-breaking space", "\u201c": "curly quotes"}
_FOR_A_URL = ("headers", "oauth", "ca_file", "client_cert", "client_key", "forward_token")
_FOR_A_COMMAND = ("args", "env", "cwd")


def _shapes(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


_SHAPES = _shapes(Settings)


def load_settings(
    environment: Mapping[str, str],
    flags: Mapping[str, Any],
    path: Path | None = None,
    target: tuple[str, Mapping[str, Any]] | None = None,
    *,
    upstreams: bool = True,
) -> Settings:
    """`target` is the upstream on the command line. A flag that is None or empty was not given.

    Without `upstreams`, what only a running proxy needs is not read from the file, and its secrets need not be set.
    """
    values: dict[str, Any] = {}
    found: dict[str, UpstreamSettings] = {}
    if path:
        with about(path):
            values, found = _from_file(path, environment, target[0] if target else None, upstreams=upstreams)
    _from_environment(environment, values)
    for name, value in flags.items():
        if value is not None and value != ():
            values[name] = fit(value, _SHAPES[name], f"--{name.replace('_', '-')}", Path())
    if target:
        found = {name: msgspec.structs.replace(one, primary=False) for name, one in found.items()}
        _add(found, target[0], _upstream({**target[1], "primary": True}, target[0], Path()))
    settings = Settings(**values, upstreams=found)
    check_settings(settings, with_upstreams=upstreams)
    return settings


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Put the file's name in front of whatever is wrong with it."""
    try:
        yield
    except ProxyError as error:
        raise ProxyError(f"{path}: {error}", error.hint) from None
    except UnicodeDecodeError:
        raise ProxyError(f"{path}: this is not UTF-8 text", "save it as UTF-8") from None
    except OSError as error:
        raise ProxyError(f"{path}: {error.strerror}") from None
    except RecursionError as error:
        raise ProxyError(f"{path}: {error}") from None


def _from_environment(environment: Mapping[str, str], values: dict[str, Any]) -> None:
    places: dict[str, tuple[str, ...]] = {PREFIX + name.upper(): (name,) for name in _SHAPES if name not in _TABLES}
    for section, shape in _SECTIONS.items():
        places |= {f"{PREFIX}{section}_{name}".upper(): (section, name) for name in shape.__struct_fields__}
    for variable, text in environment.items():
        if not variable.startswith(PREFIX) or variable in _NOT_SETTINGS or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        if not (place := places.get(variable)):
            raise ProxyError(f"unknown setting {variable}", did_you_mean(variable, [*places, *_NOT_SETTINGS]))
        if not (text := text.strip()):
            continue
        shape = _shapes(_SECTIONS[place[0]])[place[1]] if place[1:] else _SHAPES[place[0]]
        value = fit(text.replace(",", " ").split() if shape == list[str] else text, shape, variable, Path())
        if place[1:]:
            value = msgspec.structs.replace(values.get(place[0]) or _SECTIONS[place[0]](), **{place[1]: value})
        values[place[0]] = value


def _from_file(
    path: Path, environment: Mapping[str, str], target: str | None, *, upstreams: bool
) -> tuple[dict[str, Any], dict[str, UpstreamSettings]]:
    text, folder = path.read_text("utf-8-sig"), path.absolute().parent
    variables = Variables(environment, folder)
    values, entries = {}, []
    if isinstance(document := parse_text(text), Document):
        if not (sections := client_file.sections(document)):
            raise client_file.no_sections(document.value)
        for section in sections if upstreams else ():
            for name, written in document.get(section).items():
                place = ".".join((*section, name))
                if (entry := client_file.as_upstream(written, place, variables, folder)) is not None:
                    entries.append((name, place, entry))
    else:
        table = known_keys(document, Settings.__struct_fields__, "")
        for unread in () if upstreams else _FOR_SERVE if target else (*_FOR_SERVE, "model", "sources"):
            table.pop(unread, None)
        for name, written in fit(table.pop("upstreams", {}), dict[str, Any], "upstreams", folder).items():
            if upstreams:
                entries.append((name, f"upstreams.{name}", variables.expand(written, f"upstreams.{name}")))
            elif target and upstream_name(name) == upstream_name(target):
                hint = "name no server on the command line, or give it another --name"
                raise ProxyError(f'"upstreams.{name}" would not apply to the server on the command line', hint)
        values = {
            name: fit(variables.expand(value, name), _SHAPES[name], name, folder) for name, value in table.items()
        }
    if (
        (memory := values.get("memory"))
        and memory.model
        and (memory.model[0] == "." or (folder / memory.model).is_dir())
    ):
        values["memory"] = msgspec.structs.replace(memory, model=str(folder / memory.model))
    found: dict[str, UpstreamSettings] = {}
    for name, place, entry in entries:
        _add(found, name, _upstream(entry, place, folder))
    if len(primaries := [name for name, one in found.items() if one.primary]) > 1:
        raise ProxyError(f"only one upstream can be the primary, not {' and '.join(primaries)}")
    return values, found


def parse_text(text: str) -> Document | dict[str, Any]:
    # A reload may meet a file that is being saved, and must not take that for one without upstreams.
    if not text.strip():
        raise ProxyError("the file is empty")
    try:
        return Document(text) if text.lstrip().startswith(("{", "/")) else tomllib.loads(text)
    except (ProxyError, tomllib.TOMLDecodeError) as error:
        pasted = (f"it holds {what}, as text copied from a page may" for mark, what in _PASTED.items() if mark in text)
        raise ProxyError(str(error), getattr(error, "hint", None) or next(pasted, None)) from None


def _add(found: dict[str, UpstreamSettings], written: str, one: UpstreamSettings) -> None:
    if (name := upstream_name(written)) in found:
        raise ProxyError(f'two upstreams would be named "{name}"', "rename one")
    found[name] = one


def _upstream(entry: object, place: str, folder: Path) -> UpstreamSettings:
    one: UpstreamSettings = fit(entry, UpstreamSettings, place, folder)
    one = msgspec.structs.replace(one, url=one.url and one.url.strip(), command=one.command and one.command.strip())
    if bool(one.url) == bool(one.command):
        raise ProxyError(f'"{place}" needs either a "command" or a "url"')
    for name in _FOR_A_COMMAND if one.url else _FOR_A_URL:
        if getattr(one, name):
            raise ProxyError(f'"{place}" has a {"url" if one.url else "command"}, so "{name}" would have no effect')
    if one.url and not re.fullmatch(r"(?i)https?://[^\s/?#]+\S*", one.url):
        raise ProxyError(f'"{place}.url" is not a valid URL', "it must begin with http:// or https://")
    for name, value in one.headers.items():
        if not HEADER_NAME.fullmatch(name) or not value.strip().isprintable():
            raise ProxyError(f'"{place}.headers.{name}" is not a valid header')
    if (oauth := one.oauth) and (oauth.client_id or oauth.client_secret or oauth.grant == "client_credentials"):
        for name in ("issuer", "client_id", *(["client_secret"] if oauth.grant == "client_credentials" else [])):
            if not getattr(oauth, name):
                raise ProxyError(f'"{place}.oauth" needs "{name}"')
    cwd, command = one.cwd and str(folder / Path(one.cwd).expanduser()), one.command
    if command and Path(command).name != command:
        command = str((Path(cwd or folder) / Path(command).expanduser()).absolute())
    return msgspec.structs.replace(one, command=command, cwd=cwd)
