"""The socket that clients reach, with or without TLS, and the watch over its open streams."""

import asyncio
import ssl
import time
from functools import partial

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts.connection import Connection, Handler
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.tasks import Tasks, until

# Longer than any load balancer keeps an idle connection, so that it is never we who close one under a request.
_IDLE_SECONDS, _CLOSE_SECONDS = 3630, 4
_TEND_SECONDS, _BEHIND_SECONDS, _STOPPED_SECONDS = 0.25, 2, 120


class Listener:
    def __init__(self, settings: Settings, port: int, handle: Handler) -> None:
        self._settings = settings
        self._port = port
        self._handle = handle
        self._connections: set[Connection] = set()
        self._serving = Tasks()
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
        connection = partial(Connection, self._handle, self._connections, self._serving)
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
        for connection in list(self._connections):
            connection.take_no_more()
        await until(lambda: not any(connection.busy for connection in self._connections), _CLOSE_SECONDS)
        await self._serving.cancel()

    async def _tend(self) -> None:
        now = time.monotonic()
        connections = list(self._connections)
        self._shed(connections, now)
        for connection in connections:
            if connection.sink:
                await connection.sink.tend(now)
            elif connection.idle_since and now - connection.idle_since > _IDLE_SECONDS:
                connection.take_no_more()

    def _shed(self, connections: list[Connection], now: float) -> None:
        """Cut readers that have stopped, and slow ones past `max_buffered_bytes`. Their results are on record."""
        for one in connections:
            one.look(now)
        behind = sorted((one for one in connections if one.backlog), key=lambda one: one.behind_since)
        excess = sum(one.backlog for one in behind) - self._settings.buffer_bytes
        for one in behind:
            too_slow = excess > 0 and now - one.behind_since >= _BEHIND_SECONDS
            if too_slow or now - one.moved_at >= _STOPPED_SECONDS:
                one.transport.abort()
                excess -= one.backlog
