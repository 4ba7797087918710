"""What the proxy asks of an outside source of identity, and how it reaches one."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import aiohttp
import orjson
from yarl import URL

from mcp_audit_proxy.egress import proxy_for
from mcp_audit_proxy.errors import ProxyError

_TIMEOUT_SECONDS = 5
_MAX_ANSWER_BYTES = 1 << 20
_MAX_BACK_OFF_SECONDS = 3600


class Grant(NamedTuple):
    """What a source says of a token."""

    namespace: str
    principal: str
    scopes: frozenset[str]
    expires_us: int | None
    owners: tuple[str, ...]
    """Who vouches for the namespace: now, and then under any former names."""
    authority: float


class Source(Protocol):
    def takes(self, secret: str) -> bool:
        """Could this be one of its tokens? It is shown no others."""

    async def check(self, secret: str) -> tuple[Grant | None, float]:
        """Return the grant, if any, and for how many seconds that can be trusted. Raises Unreachable."""

    async def close(self) -> None: ...


class Unreachable(ProxyError):
    def __init__(self, message: str, retry_seconds: float = 1) -> None:
        super().__init__(message)
        self.retry_seconds = min(max(retry_seconds, 1), _MAX_BACK_OFF_SECONDS)


class Answered(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: dict[str, Any]
    """Empty unless it was a JSON object."""
    raw: bytes

    @property
    def retry_seconds(self) -> float:
        text = self.headers.get("Retry-After", "")
        return int(text) if text.isdecimal() else 1


class JsonClient:
    def __init__(self, ca_file: Path | None, seconds: float = _TIMEOUT_SECONDS) -> None:
        try:
            tls = ssl.create_default_context(cafile=ca_file) if ca_file else True
        except OSError as error:
            raise ProxyError(f"cannot load {ca_file}: {error}") from None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept": "application/json", "User-Agent": "mcp-audit-proxy"},
        )

    async def request(self, method: str, url: str, **options: Any) -> Answered:
        """Raises Unreachable. A redirect is not followed, since a token may be on board."""
        body = b""
        try:
            async with self._session.request(
                method, url, allow_redirects=False, proxy=proxy_for(URL(url).origin()), **options
            ) as response:
                while len(body) <= _MAX_ANSWER_BYTES and (chunk := await response.content.readany()):
                    body += chunk
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            reason = error if isinstance(error, OSError) and str(error) else type(error).__name__
            raise Unreachable(f"{URL(url).with_user(None).with_query(None)} cannot be reached: {reason}") from None
        try:
            value = orjson.loads(body)
        except ValueError:
            value = None
        return Answered(response.status, response.headers, value if isinstance(value, dict) else {}, body)

    async def close(self) -> None:
        await self._session.close()
