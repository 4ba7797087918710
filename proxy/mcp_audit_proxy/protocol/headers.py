"""Modern requests mirror parts of their body in HTTP headers. The two must agree."""

import base64
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from multidict import CIMultiDict

from mcp_audit_proxy.protocol.frames import HEADER_MISMATCH, VERSION_KEY, Frame, Refusal, fields

Mirrors: TypeAlias = Mapping[str, tuple[str, ...]]
"""For each `Mcp-Param-*` header of a tool, the path of the argument that it mirrors."""

_NAMED_BY = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=", re.DOTALL)
_PLAIN = re.compile(r"(?:[!-~](?:[ -~]*[!-~])?)?")
_ZERO_FRACTION = re.compile(r"\.0+$")
HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def encode_value(text: str) -> str:
    if _PLAIN.fullmatch(text) and not _WRAPPED.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def decode_value(value: str | None) -> str | None:
    """None for a header that is missing or badly encoded."""
    if value is None or not (wrapped := _WRAPPED.fullmatch(value := value.strip(" \t"))):
        return value
    try:
        return base64.b64decode(wrapped[1], validate=True).decode()
    except ValueError:
        return None


def mirrors_of(schema: object, path: tuple[str, ...] = ()) -> Mirrors:
    """Find the `x-mcp-header` marks in a tool's input schema."""
    found: dict[str, tuple[str, ...]] = {}
    for key, inner in fields(fields(schema).get("properties")).items():
        name = fields(inner).get("x-mcp-header")
        if isinstance(name, str) and HEADER_NAME.fullmatch(name):
            found[f"Mcp-Param-{name}"] = (*path, key)
        found.update(mirrors_of(inner, (*path, key)))
    return found


def mirrored(request: Frame, mirrors: Mirrors) -> dict[str, str]:
    """The headers that a modern request must carry, with their values not yet encoded."""
    expected = {"MCP-Protocol-Version": str(request.meta[VERSION_KEY]), "Mcp-Method": request.method or ""}
    if type(name := request.params.get(_NAMED_BY.get(request.method or "", ""))) is str:
        expected["Mcp-Name"] = name
    for header, path in mirrors.items():
        if isinstance(value := _argument(request, path), bool):
            expected[header] = str(value).lower()
        elif isinstance(value, str | int | float):
            expected[header] = str(value)
    return expected


def _argument(request: Frame, path: tuple[str, ...]) -> Any:
    value: Any = request.params.get("arguments")
    for key in path:
        value = fields(value).get(key)
    return int(value) if type(value) is float and value.is_integer() else value


def request_headers(frame: Frame | None, legacy_version: str | None, mirrors: Mirrors) -> CIMultiDict[str]:
    """The headers of a request that the proxy makes on behalf of a client which has none."""
    headers = CIMultiDict(Accept="application/json, text/event-stream")
    headers["Content-Type"] = "application/json"
    if frame and frame.modern:
        headers.update({name: encode_value(value) for name, value in mirrored(frame, mirrors).items()})
    elif legacy_version and not (frame and frame.method == "initialize"):
        headers["MCP-Protocol-Version"] = encode_value(legacy_version)
    return headers


def check_mirrored(request: Frame, headers: Mapping[str, str], mirrors: Mirrors) -> None:
    """Raise Refusal unless a modern request's headers say what its body says."""
    expected = mirrored(request, mirrors)
    for header in mirrors:
        if header in headers and header not in expected:
            raise Refusal(HEADER_MISMATCH, f"the {header} header has no argument in the body")
    for header, value in expected.items():
        sent = headers.get(header)
        if sent and header in mirrors and type(_argument(request, mirrors[header])) is int:
            sent = _ZERO_FRACTION.sub("", sent)
        if (sent != value or value.startswith("=?")) and decode_value(sent) != value:
            raise Refusal(HEADER_MISMATCH, f"the {header} header is missing or does not match the body")
