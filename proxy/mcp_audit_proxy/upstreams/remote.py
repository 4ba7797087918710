"""Requests to an upstream's host. They carry its own credentials, and are sent at most once."""

import asyncio
import functools
import ssl
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import quote

import structlog
from multidict import CIMultiDict
from yarl import URL

from mcp_audit_proxy import __version__
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.protocol.http import Malformed
from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.upstreams import template
from mcp_audit_proxy.upstreams.base import Failure
from mcp_audit_proxy.upstreams.http_client import HttpClient, NotSent, Response, basic_credentials

log = structlog.get_logger()

_PROBE_SECONDS = 0.5
_USER_AGENT = f"mcp-audit-proxy/{__version__}"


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
        self.target = functools.lru_cache(maxsize=1024)(self._target)
        try:
            static = "Authorization" in self.target("name")[1]
        except ValueError:
            raise ProxyError(f'the address of upstream "{name}" is not a valid URL') from None
        self._credentials = None if static or settings.forward_token else credentials
        self._client = HttpClient(tls_context(name, settings))

    async def request(
        self, method: str, namespace: str, headers: CIMultiDict[str], body: bytes | None, url: URL | None = None
    ) -> Response:
        """Raises Failure, also for a redirect or a refusal of our credentials."""
        home, own = self.target(namespace)
        headers.update(own)
        headers.setdefault("User-Agent", _USER_AGENT)
        headers.setdefault("Accept", "*/*")
        try:
            if token := await self._token(home, None) if self._credentials else None:
                headers["Authorization"] = f"Bearer {token}"
            response = await self._client.request(method, url or home, headers.items(), body)
            # A 401 says that nothing ran, so this alone may be sent again.
            if response.head.status == 401 and self._credentials:
                response.close()
                if fresh := await self._token(home, token or ""):
                    headers["Authorization"] = f"Bearer {fresh}"
                    response = await self._client.request(method, url or home, headers.items(), body)
        except NotSent as error:
            raise self._failure("cannot be reached", str(error)) from None
        except Malformed as error:
            raise self.dropped(error) from None
        if (status := response.head.status) == 407 or (status == 401 and not self._settings.forward_token):
            response.close()
            hint = f"; sign in with `mcp-audit-proxy login {home.with_query(None)}`" if self._credentials else ""
            raise self._failure("refused the proxy's credentials", f"HTTP {status}{hint}")
        if 300 <= status < 400:
            response.close()
            target = response.head.headers.get("Location", "").partition("?")[0]
            raise self._failure("answered with a redirect", f"none is followed, so configure {target} instead")
        return response

    def dropped(self, error: Malformed) -> Failure:
        return self._failure("lost its connection", str(error), ran=True)

    async def close(self) -> None:
        self._client.close()

    def _target(self, namespace: str) -> tuple[URL, Mapping[str, str]]:
        url = URL(template.fill(self._settings.url or "", namespace))
        own = CIMultiDict({"Host": url.host_port_subcomponent or "", "Accept-Encoding": "identity"})
        if credentials := basic_credentials(url):
            own["Authorization"] = credentials
        if namespace and self._settings.send_namespace != "off":
            own["X-Audit-Namespace"] = quote(namespace, safe="")
        own.update({name: template.fill(value, namespace).strip() for name, value in self._settings.headers.items()})
        return url, own

    async def _token(self, url: URL, rejected: str | None) -> str | None:
        assert self._credentials
        try:
            return await self._credentials.token(str(url), rejected)
        except ProxyError as error:
            raise self._failure("could not be signed in to", str(error)) from None

    def _failure(self, what: str, detail: str, *, ran: bool = False) -> Failure:
        log.warning(what, upstream=self.name, reason=detail)
        return Failure(f'upstream "{self.name}" {what}' + (f": {detail}" if self._candid else ""), ran=ran)
