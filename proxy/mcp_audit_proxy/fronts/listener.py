"""The socket that clients reach, with or without TLS, and the watch over its open streams."""

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from aiohttp import web

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts.http_sink import HttpSink
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.tasks import Tasks

_MAX_HEADER_BYTES = 65_536
_TEND_SECONDS, _BEHIND_SECONDS = 0.25, 2


class Connection(web.RequestHandler):
    sink: HttpSink | None = None
    behind_since = 0.0
    """Since when it has left some of what it was sent unread."""

    def connection_lost(self, exc: BaseException | None) -> None:
        """Tell the sink that its client has gone, and leave it to the gateway what that should stop."""
        if self.sink:
            self.sink.lose()
        super().connection_lost(exc)

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp runs its parser again after each read of a body, which only a paused parser needs."""
        if self._reading_paused:
            super().resume_reading(resume_parser)


class Listener:
    def __init__(
        self, settings: Settings, port: int, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
    ) -> None:
        self._settings = settings
        self._port = port
        self._server = web.Server(handle)
        self._socket: asyncio.Server | None = None
        self._chores = Tasks()
        self.certificate = self.load_certificate()
        """Each new connection gets the one that is here then."""
        self.base_url = ""

    def load_certificate(self) -> ssl.SSLContext | None:
        if not self._settings.tls_cert:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self._settings.tls_cert, self._settings.tls_key, password="")
        except OSError as error:
            hint = "tls_cert and tls_key must be PEM files that belong together, the key without a password"
            raise ProxyError(f"cannot load {self._settings.tls_cert}: {error}", hint) from None
        context.sni_callback = lambda connection, *_: setattr(connection, "context", self.certificate)
        return context

    async def start(self) -> None:
        host, port, tls = self._settings.host, self._port, self.certificate
        loop = asyncio.get_running_loop()
        options: dict[str, Any] = {"access_log": None, "max_field_size": _MAX_HEADER_BYTES}
        connection = partial(Connection, self._server, loop=loop, **options)
        try:
            self._socket = await loop.create_server(connection, host, port, backlog=1024, ssl=tls)
        except OSError as error:
            raise ProxyError(f"cannot listen on {host}:{port}: {error.strerror}", "choose another --port") from None
        self._chores.every(_TEND_SECONDS, self._tend)
        port = self._socket.sockets[0].getsockname()[1]
        self.base_url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"

    async def close(self) -> None:
        await self._chores.cancel()
        if self._socket:
            self._socket.close()
        self._server.pre_shutdown()
        await self._server.shutdown(timeout=2)

    async def _tend(self) -> None:
        now = time.monotonic()
        connections = cast(list[Connection], self._server.connections)
        self._shed(connections, now)
        for connection in connections:
            if connection.sink:
                await connection.sink.tend(now)

    def _shed(self, connections: list[Connection], now: float) -> None:
        """Slow readers cannot make us keep more than `max_buffered_bytes` for them. Their results are on record."""
        behind = []
        for one in connections:
            size = one.transport.get_write_buffer_size() if one.transport else 0
            one.behind_since = (one.behind_since or now) if size else 0.0
            if size:
                behind.append((one, size))
        excess = sum(size for _, size in behind) - self._settings.max_buffered_bytes
        for one, size in sorted(behind, key=lambda pair: pair[0].behind_since):
            if excess > 0 and one.transport and now - one.behind_since >= _BEHIND_SECONDS:
                one.transport.abort()
                excess -= size
