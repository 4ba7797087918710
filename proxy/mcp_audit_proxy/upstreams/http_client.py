"""HTTP/1.1 requests to an upstream, on connections that are kept for the next.

aiohttp's client would take almost as long over the request as the rest of a call does, audit included.
"""

import asyncio
import functools
import socket
import ssl
import time
from base64 import b64encode
from collections.abc import Collection
from contextlib import suppress
from typing import cast

import aiohappyeyeballs
from msgspec import Struct
from yarl import URL

from mcp_audit_proxy.egress import proxy_for
from mcp_audit_proxy.protocol.http import Head, Malformed, render_head
from mcp_audit_proxy.wire import Wire

_CONNECT_SECONDS, _NEXT_ADDRESS_SECONDS = 15, 0.25
# Below the 5 s after which uvicorn and Node close an idle connection. A POST that meets such a
# close cannot be told from one that ran, and may not be repeated.
_IDLE_SECONDS = 4

_Origin = tuple[str, str]


class NotSent(Exception):
    """Its message, like that of `Malformed`, quotes no URL, since one may hold a credential."""


class _Connection(Wire):
    def __init__(self) -> None:
        super().__init__(requests=False)
        self.idle_since = 0.0

    async def ask(self, request: bytes) -> Head:
        reader = self.reader
        if self.transport.is_closing():
            raise NotSent(self._how_it_ended("at once"))
        try:
            self.transport.write(request)
            del request
            while not (head := reader.buffer and reader.head()) or head.status < 200:
                if self.closed and not head:
                    raise Malformed(self._how_it_ended("without an answer"))
                if not head:
                    await self.arrival()
        except BaseException:
            self.transport.abort()
            raise
        return head

    async def secured(self, url: URL, tls: ssl.SSLContext) -> "_Connection":
        inner, name = _Connection(), (url.raw_host or "").rstrip(".")
        # uvloop's TLS transport drops what it still holds if the server closes while it is paused.
        inner.tap = self.tap
        try:
            transport = await asyncio.get_running_loop().start_tls(self.transport, inner, tls, server_hostname=name)
        except BaseException:
            self.transport.abort()
            raise
        inner.connection_made(cast(asyncio.Transport, transport))
        return inner

    def _how_it_ended(self, when: str) -> str:
        return f"it closed {when}" + (f": {self.failure}" if self.failure else "")

    def is_fit(self, now: float) -> bool:
        return now - self.idle_since < _IDLE_SECONDS and not self.reader.buffer and not self.transport.is_closing()


class Response(Struct):
    """Read it to its end or close it. Reading raises Malformed."""

    head: Head
    _connection: _Connection | None
    _client: "HttpClient"
    _origin: _Origin

    def small_body(self, limit_bytes: int) -> bytes:
        """The body if it is small and has all arrived, and otherwise nothing."""
        if self._connection and (body := self._connection.reader.small_body(limit_bytes)):
            self.close()
            return body
        return b""

    async def piece(self) -> bytes:
        """Nothing at the end."""
        if not (connection := self._connection):
            return b""
        piece = await connection.piece()
        if connection.reader.ended:
            self.close()
        return piece

    def close(self) -> None:
        if connection := self._connection:
            self._connection, reader, transport = None, connection.reader, connection.transport
            with suppress(Malformed):
                while not reader.ended and reader.buffer and not self.head.compressed:
                    reader.piece(closed=False)
            if reader.ended and reader.reusable and self.head.keep_alive and not transport.get_write_buffer_size():
                self._client.keep(self._origin, connection)
            else:
                transport.abort()


class HttpClient:
    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._idle: dict[_Origin, list[_Connection]] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def request(
        self, method: str, url: URL, headers: Collection[tuple[str, str]], body: bytes | None
    ) -> Response:
        """`headers` must include Host. Raises NotSent, or Malformed if the request may have arrived."""
        try:
            head = render_head(f"{method} {url.raw_path_qs} HTTP/1.1", headers, None if body is None else len(body))
        except ValueError as error:
            raise NotSent(str(error)) from None
        idle, now = self._idle.get(origin := (url.scheme, url.raw_authority)), time.monotonic()
        while idle and not idle[-1].is_fit(now):
            idle.pop().transport.abort()
        kept = idle.pop() if idle else None
        if kept and body is None:
            # It runs nothing, so it may be repeated if the connection turns out to be stale.
            with suppress(Malformed):
                return Response(await kept.ask(head), kept, self, origin)
            kept = None
        connection = kept or await self._connect(url)
        return Response(await connection.ask(head + (body or b"")), connection, self, origin)

    def keep(self, origin: _Origin, connection: _Connection) -> None:
        connection.idle_since = time.monotonic()
        self._idle.setdefault(origin, []).append(connection)
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop_unfit)

    def close(self) -> None:
        self._drop_unfit(float("inf"))

    def _drop_unfit(self, now: float | None = None) -> None:
        idle, self._idle, now = self._idle, {}, now or time.monotonic()
        for origin, connections in idle.items():
            for connection in connections:
                if connection.is_fit(now):
                    self._idle.setdefault(origin, []).append(connection)
                else:
                    connection.transport.abort()
        self._sweep = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop_unfit) if self._idle else None

    async def _connect(self, url: URL) -> _Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                connection = await (_tunnel(URL(proxy), url) if (proxy := proxy_for(url)) else _open(url))
                if url.scheme == "https":
                    return await connection.secured(url, self._tls or _public_tls())
                return connection
        except (OSError, ValueError, Malformed) as error:
            reason = str(error) or ("timed out" if isinstance(error, TimeoutError) else "it was closed")
            raise NotSent(f"cannot connect to {url.host_port_subcomponent}: {reason}") from None


def basic_credentials(url: URL) -> str | None:
    if url.user is None and url.password is None:
        return None
    return "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()


@functools.cache
def _public_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


async def _open(url: URL) -> _Connection:
    if not url.raw_host:
        raise ValueError("the URL has no host")
    loop = asyncio.get_running_loop()
    addresses = await loop.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    connected = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    return (await loop.create_connection(_Connection, sock=connected))[1]


async def _tunnel(proxy: URL, url: URL) -> _Connection:
    headers = {"Host": (target := f"{url.host_subcomponent}:{url.port}")}
    if credentials := basic_credentials(proxy):
        headers["Proxy-Authorization"] = credentials
    request, connection = render_head(f"CONNECT {target} HTTP/1.1", headers.items(), None), await _open(proxy)
    if proxy.scheme == "https":
        connection = await connection.secured(proxy, _public_tls())
    if (status := (await connection.ask(request)).status) >= 300:
        connection.transport.abort()
        raise ConnectionError(f"HTTPS_PROXY answered with HTTP {status}")
    return connection
