"""What can be parsed in more than one way is not a frame.

Servers disagree about batches, repeated keys, byte-order marks and letter case, and each
disagreement lets a call run as something other than what was recorded.
"""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import orjson
from jiter import from_json
from msgspec import Struct

from mcp_audit_proxy.protocol import splice

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

# The proxy's own codes lie outside the range that JSON-RPC and MCP reserve.
UNAUTHORIZED = -31001
FORBIDDEN = -31002
UNKNOWN_SESSION = -31003
NOT_RECORDED = -31004
RESULT_WITHHELD = -31005
UPSTREAM_FAILED = -31006
UNAVAILABLE = -31007
LIMITED = -31008

MAX_NESTING = 200
"""The parser's own bound, far above any real schema."""

NAMESPACE_KEY = "mcp-audit-proxy/namespace"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_ID = rb'"id"\s*:\s*(0|-?[1-9]\d{0,30}|"[ !#-\[\]-~]{0,128}")\s*'
_SIBLING = rb'"(?:jsonrpc|method)"\s*:\s*"[^"\\]{0,128}"\s*'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:%b,\s*){0,2}%b," % (_SIBLING, _ID))
_ID_LAST = re.compile(rb",\s*%b(?:,\s*%b){0,2}\}\s*$" % (_ID, _SIBLING))


class Refusal(Exception):
    """A frame that goes no further, and the answer that says why."""

    def __init__(self, code: int, message: str, status: int = 400, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.data = data
        self.raw_id = b"null"
        self.retry_seconds = 1 if status == 503 else None
        self.lacking: str | None = None
        """The scope that would have let it through."""


class _Keys:
    """The keys that mean something at one level of a frame."""

    def __init__(self, *names: str) -> None:
        self.exact = frozenset(names)
        self._folded = {name.casefold() for name in names}

    def check(self, keys: Mapping[str, Any]) -> None:
        """Go's decoder matches keys without regard to case, so look-alikes are ambiguous."""
        seen = set(self._folded)
        for key in keys:
            if key not in self.exact:
                if (folded := key.casefold()) in seen:
                    raise Refusal(INVALID_REQUEST, "two keys, or a key and a standard one, differ only in case")
                seen.add(folded)


_ENVELOPE = _Keys("jsonrpc", "id", "method", "params", "result", "error")
_PARAMS = _Keys(
    *("name", "arguments", "_meta", "uri", "cursor", "requestState", "inputResponses"),
    *("requestId", "task", "taskId", "protocolVersion", "capabilities"),
)
_META = _Keys(
    *(NAMESPACE_KEY, VERSION_KEY, "progressToken"),
    *("io.modelcontextprotocol/clientCapabilities", "io.modelcontextprotocol/clientInfo"),
)


class Frame(Struct, eq=False):
    """One JSON-RPC message: its bytes as received, and a reading of them that is never relayed."""

    raw: bytes
    value: dict[str, Any]
    id: str | int | float | None
    method: str | None
    params: Mapping[str, Any] = _NOTHING
    meta: Mapping[str, Any] = _NOTHING
    result: Mapping[str, Any] = _NOTHING
    modern: bool = False

    @property
    def raw_id(self) -> bytes:
        if type(self.id) is int and self.id:
            return b"%d" % self.id
        return b"null" if self.id is None else splice.member(self.raw, "id")

    @property
    def error_code(self) -> int | None:
        """None unless this is an error; 0 for one without a usable code."""
        if (error := self.value.get("error")) is None:
            return None
        code = fields(error).get("code")
        return code if type(code) is int else 0


def fields(value: object) -> Mapping[str, Any]:
    """Read a value that should be an object, and might be anything."""
    return value if type(value) is dict else _NOTHING


def load(text: bytes) -> Any:
    """Read JSON strictly, but for lone surrogates. Raises ValueError."""
    try:
        return from_json(text, allow_inf_nan=False, cache_mode="keys", catch_duplicate_keys=True)
    except ValueError:
        mended = splice.mend_surrogates(text)
        if mended == text:
            raise
    return load(mended)


def parse(raw: bytes) -> Frame:
    """Return the one message in `raw`. Raises Refusal."""
    try:
        value = load(raw)
    except ValueError as error:
        raise _unreadable(raw, str(error)) from None
    if type(value) is not dict:
        reason = "batches are not accepted" if type(value) is list else "a frame must be a JSON object"
        raise Refusal(INVALID_REQUEST, reason)
    frame = Frame(raw, value, value.get("id"), value.get("method"))
    if frame.id is not None and type(frame.id) not in (int, str, float):
        raise Refusal(INVALID_REQUEST, '"id" must be a string or a number')
    try:
        _check(frame, value)
    except Refusal as refusal:
        refusal.raw_id = frame.raw_id
        raise
    return frame


def _check(frame: Frame, value: dict[str, Any]) -> None:
    if not value.keys() <= _ENVELOPE.exact:
        _ENVELOPE.check(value)
    if value.get("jsonrpc") != "2.0":
        raise Refusal(INVALID_REQUEST, '"jsonrpc" must be "2.0"')
    if "method" not in value:
        failed, result = value.get("error") is not None, value.get("result")
        if type(result) is dict:
            frame.result = result
        if result is not None if failed else "result" not in value:
            raise Refusal(INVALID_REQUEST, 'a frame needs exactly one of "method", "result" and "error"')
        return
    if type(frame.method) is not str or "result" in value or "error" in value:
        raise Refusal(INVALID_REQUEST, '"method" must be a string, with no "result" or "error" beside it')
    if (params := value.get("params")) is None:
        return
    if type(params) is not dict:
        raise Refusal(INVALID_REQUEST, '"params" must be an object')
    if not params.keys() <= _PARAMS.exact:
        _PARAMS.check(params)
    frame.params = params
    if (meta := params.get("_meta")) is None:
        return
    if type(meta) is not dict:
        raise Refusal(INVALID_REQUEST, '"_meta" must be an object')
    if not meta.keys() <= _META.exact:
        _META.check(meta)
    frame.meta, frame.modern = meta, VERSION_KEY in meta


def _unreadable(raw: bytes, reason: str) -> Refusal:
    if raw.startswith(b"\xef\xbb\xbf"):
        return Refusal(INVALID_REQUEST, "a frame must not begin with a byte-order mark")
    if "duplicate key" in reason:
        refusal = Refusal(INVALID_REQUEST, "a key is repeated within one object")
    elif "recursion limit" in reason:
        refusal = Refusal(INVALID_REQUEST, f"the frame is nested more than {MAX_NESTING} levels deep")
    else:
        return Refusal(PARSE_ERROR, f"not valid JSON: {reason}")
    refusal.raw_id = outer_id(raw) or b"null"
    return refusal


def outer_id(raw: bytes) -> bytes | None:
    """Find the id of a frame that cannot be parsed, so that its sender is not left waiting.

    Only the two ends are read, where every SDK writes the id; the middle may be missing.
    """
    found = _ID_FIRST.match(raw) or _ID_LAST.search(raw[-256:])
    return found[1] if found else None


def too_large(limit_bytes: int) -> Refusal:
    return Refusal(INVALID_REQUEST, f"the frame is larger than {limit_bytes} bytes (max_frame_bytes)", 413)


def error_frame(raw_id: bytes, code: int, message: str, data: object = None) -> bytes:
    error = {"code": code, "message": message} | ({} if data is None else {"data": data})
    return b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (raw_id, orjson.dumps(error))


def result_frame(raw_id: bytes, result: object) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (raw_id, orjson.dumps(result))


def own_frame(method: str, params: object = None, request_id: int | None = None) -> Frame:
    """A request or notification that the proxy itself sends."""
    members = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
    return parse(orjson.dumps({key: value for key, value in members.items() if value is not None}))
