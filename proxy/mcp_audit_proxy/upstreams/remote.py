"""Requests to an upstream's host. They carry its own credentials, and are sent at most once."""

import asyncio
import functools
import ssl
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import quote

import aiohttp
import structlog
from multidict import CIMultiDict
from yarl import URL

from mcp_audit_proxy.egress import proxy_for
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.upstreams import template
from mcp_audit_proxy.upstreams.base import Failure

log = structlog.get_logger()

_CONNECT_SECONDS, _PROBE_SECONDS = 15, 0.5
# Below the 5 s after which uvicorn and Node close an idle connection. A POST that meets such a
# close cannot be told from one that ran, and may not be repeated.
_IDLE_SECONDS = 4
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError, ValueError)


class Credentials(Protocol):
    async def token(self, url: str, rejected: str | None = None) -> str | None:
        """A bearer token other than `rejected`, or None if there is none. Raises ProxyError."""


def tls_context(name: str, settings: UpstreamSettings, *, also_public: bool = False) -> ssl.SSLContext | None:
    """None means the defaults. A private CA replaces the public ones, unless `also_public`."""
    if not (settings.ca_file or settings.client_cert):
        return None
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if also_public:
            context.load_default_certs()
        if settings.client_cert:
            context.load_cert_chain(settings.client_cert, settings.client_key, password="")
    except OSError as error:
        hint = "ca_file, client_cert and client_key must be PEM files, the key without a password"
        raise ProxyError(f'cannot load the certificates of upstream "{name}": {error}', hint) from None
    return context


async def is_listening(url: str | None) -> bool:
    """Whether a server takes connections. Nothing is sent."""
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            _, writer = await asyncio.open_connection((target := URL(url or "")).host, target.port)
    except (OSError, ValueError):
        return False
    writer.close()
    return True


class Remote:
    def __init__(self, name: str, settings: UpstreamSettings, credentials: Credentials | None, *, candid: bool) -> None:
        """`candid` tells the client why a request failed, for a client that is the operator's own."""
        self.name = name
        self._settings = settings
        self._candid = candid
        static = any(header.lower() == "authorization" for header in settings.headers)
        self.target = functools.lru_cache(maxsize=1024)(self._target)
        try:
            static = static or self.target("name")[0].user is not None
        except ValueError:
            raise ProxyError(f'the address of upstream "{name}" is not a valid URL') from None
        self._credentials = None if static or settings.forward_token else credentials
        self._tls = tls_context(name, settings)
        self._client: aiohttp.ClientSession | None = None

    async def request(
        self, method: str, namespace: str, headers: CIMultiDict[str], body: bytes | None, url: URL | None = None
    ) -> aiohttp.ClientResponse:
        """Raises Failure, also for a redirect or a refusal of our credentials."""
        home, own = self.target(namespace)
        headers.update(own)
        token = await self._token(home, None) if self._credentials else None
        response = await self._send(method, url or home, headers, body, token)
        # A 401 says that nothing ran, so this alone may be sent again.
        if response.status == 401 and self._credentials:
            response.close()
            if fresh := await self._token(home, token or ""):
                response = await self._send(method, url or home, headers, body, fresh)
        if response.status == 407 or (response.status == 401 and not self._settings.forward_token):
            response.close()
            hint = f"; sign in with `mcp-audit-proxy login {home.with_query(None)}`" if self._credentials else ""
            raise self._failure("refused the proxy's credentials", f"HTTP {response.status}{hint}")
        if 300 <= response.status < 400:
            response.close()
            target = response.headers.get("Location", "").partition("?")[0]
            raise self._failure("answered with a redirect", f"none is followed, so configure {target} instead")
        return response

    def dropped(self, error: Exception) -> Failure:
        return self._failure("lost its connection", _describe(error), ran=True)

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    def _target(self, namespace: str) -> tuple[URL, Mapping[str, str]]:
        own = {"Accept-Encoding": "identity"}
        if namespace and self._settings.send_namespace != "off":
            own["X-Audit-Namespace"] = quote(namespace, safe="")
        headers = {name: template.fill(value, namespace).strip() for name, value in self._settings.headers.items()}
        return URL(template.fill(self._settings.url or "", namespace)), own | headers

    async def _token(self, url: URL, rejected: str | None) -> str | None:
        assert self._credentials
        try:
            return await self._credentials.token(str(url), rejected)
        except ProxyError as error:
            raise self._failure("could not be signed in to", str(error)) from None

    async def _send(
        self, method: str, url: URL, headers: CIMultiDict[str], body: bytes | None, token: str | None
    ) -> aiohttp.ClientResponse:
        if token:
            headers["Authorization"] = f"Bearer {token}"
        self._client = self._client or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._tls or True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            return await self._client.request(
                method, url, data=body, headers=headers, allow_redirects=False, proxy=proxy_for(url)
            )
        except _NOT_SENT as error:
            raise self._failure("cannot be reached", _describe(error)) from None
        except aiohttp.ClientError as error:
            raise self.dropped(error) from None

    def _failure(self, what: str, detail: str, *, ran: bool = False) -> Failure:
        log.warning(what, upstream=self.name, reason=detail)
        return Failure(f'upstream "{self.name}" {what}' + (f": {detail}" if self._candid else ""), ran=ran)


def _describe(error: Exception) -> str:
    # aiohttp's other errors quote the URL, which may hold a credential.
    return str(error) if isinstance(error, OSError) else type(error).__name__
