"""Other paths of the primary, such as its OAuth endpoints, passed through unrecorded.

So that no MCP call can go this way, whatever could be one is refused, wherever the server might have
mounted its MCP handler: a JSON-RPC body, a stream, an upgrade, or a path that could be read as another.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import parse_qsl

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from mcp_audit_proxy.access.tokens import TOKEN_PREFIX
from mcp_audit_proxy.egress import proxy_for
from mcp_audit_proxy.fronts import http_request
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.gateway.client import Answer
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import FORBIDDEN, UPSTREAM_FAILED, Refusal
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.upstreams.remote import tls_context

_MAX_REQUEST_BYTES, _MAX_ANSWER_BYTES = 64 << 10, 4 << 20
_TIMEOUT_SECONDS = 30
_PLAIN_PATH = re.compile(r"(/(?!\.+(/|$))[\w.~-]+)*/?", re.ASCII)
_FORM = re.compile(rb"[\w.~*-]+=[\w.~*%+:/@,=&!'()$;-]*")
_RPC_KEYS = frozenset({"jsonrpc", "method", "params", "result"})
_SENT = ("Accept", "Accept-Language", "Authorization", "Cookie", "Origin", "User-Agent", "DPoP")
_SENT_IN_PREFLIGHT = ("Access-Control-Request-Method", "Access-Control-Request-Headers")
_NOT_RETURNED = frozenset(
    {"connection", "keep-alive", "transfer-encoding", "content-length", "content-encoding", "mcp-session-id"}
)


class Passage:
    def __init__(self, settings: Settings) -> None:
        [(name, primary)] = [(name, one) for name, one in settings.upstreams.items() if one.primary]
        self._patterns = settings.pass_paths
        self._url = URL(primary.url or "")
        self._forwards_tokens = primary.forward_token
        self._tls = tls_context(name, primary)

    def takes(self, path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in self._patterns)

    async def relay(self, request: Request) -> Answer:
        """Raises Refusal. The caller is anonymous, so the primary's own headers are not sent."""
        body = await http_request.read(request, _MAX_REQUEST_BYTES)
        headers = CIMultiDict(
            [(name, value) for name in (*_SENT, *_SENT_IN_PREFLIGHT) if (value := request.headers.get(name))]
        )
        credential = headers.get("Authorization", "")
        if TOKEN_PREFIX in credential or (credential.lower().startswith("bearer") and not self._forwards_tokens):
            del headers["Authorization"]
        self._check_target(request)
        if body:
            headers["Content-Type"] = _harmless_type(request, body)
        url = URL(
            f"{self._url.origin()}{request.path}{'?' * bool(request.query_string)}{request.query_string}", encoded=True
        )
        try:
            async with aiohttp.request(
                request.method,
                url,
                data=body or None,
                headers=headers,
                allow_redirects=False,
                proxy=proxy_for(self._url),
                ssl=self._tls or True,
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
            ) as response:
                return await _answer(response)
        except (aiohttp.ClientError, TimeoutError, ValueError):
            raise Refusal(UPSTREAM_FAILED, "the upstream cannot be reached", 502) from None

    def _check_target(self, request: Request) -> None:
        path, own = request.path, self._url.raw_path.lower().rstrip("/")
        is_mcp = path.lower().rstrip("/") == own or (own and path.lower().startswith(f"{own}/"))
        if is_mcp or not _PLAIN_PATH.fullmatch(path) or request.method not in ("GET", "HEAD", "POST", "OPTIONS"):
            raise _barred()
        _check_keys(request.query)


def _harmless_type(request: Request, body: bytes) -> str:
    """Some servers read a body as JSON whatever its type says, so its bytes decide, and the type is set to match."""
    if request.method != "POST":
        raise _barred()
    if _FORM.fullmatch(body):
        _check_keys(key for key, _ in parse_qsl(body.decode(), keep_blank_values=True))
        return "application/x-www-form-urlencoded"
    try:
        value = frames.load(body)
    except ValueError:
        raise _barred() from None
    if type(value) is not dict:
        raise _barred()
    _check_keys(value)
    return "application/json"


def _check_keys(keys: Iterable[str]) -> None:
    if any(key.casefold().partition("[")[0] in _RPC_KEYS for key in keys):
        raise _barred()


async def _answer(response: aiohttp.ClientResponse) -> Answer:
    if "event-stream" in response.headers.get("Content-Type", "").lower():
        raise _barred()
    body = b""
    while chunk := await response.content.readany():
        if len(body := body + chunk) > _MAX_ANSWER_BYTES:
            raise Refusal(UPSTREAM_FAILED, "the upstream's answer is too large", 502)
    if body.lstrip()[:1] in (b"{", b"[") and b'"jsonrpc"' in body:
        raise _barred()
    return Answer(
        response.status, body, [item for item in response.headers.items() if item[0].lower() not in _NOT_RETURNED]
    )


def _barred() -> Refusal:
    return Refusal(FORBIDDEN, "this could carry an MCP message, which must go to the MCP endpoint", 403)
