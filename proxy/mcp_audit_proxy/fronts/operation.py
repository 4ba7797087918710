"""The paths for operators: health, metrics and the console. What serves the last two is loaded when first asked."""

import functools
from collections.abc import Awaitable, Callable

import orjson
from aiohttp import web

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.tally import Tally
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts import http_request
from mcp_audit_proxy.fronts.guard import Guard, is_loopback
from mcp_audit_proxy.gateway.client import JSON, Answer
from mcp_audit_proxy.settings import Settings

HEALTH_PATHS = ("/healthz", "/readyz")
METRICS_PATH, CONSOLE_PATH = "/metrics", "/ui"
_FORWARDED = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP")
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


async def serve_console(console: Handler, guard: Guard, request: web.BaseRequest) -> web.StreamResponse:
    """The console checks the Origin of its forms itself, and lets no other page read an answer."""
    if not is_console_path(request.rel_url.raw_path):
        return web.Response(status=303, headers={"Location": f"{CONSOLE_PATH}/"})
    if objection := guard.objection(request.headers.get("Host"), None):
        return web.Response(status=403, text=objection[1])
    return await console(request)


def is_console_path(path: str) -> bool:
    return f"{path}/".startswith(f"{CONSOLE_PATH}/")


class Operation:
    def __init__(
        self,
        settings: Settings,
        authenticator: Authenticator,
        tally: Tally,
        unready: Callable[[], Awaitable[str | None]],
        load_metrics: Callable[[], Callable[[], Awaitable[bytes]]],
        load_console: Callable[[], Handler],
    ) -> None:
        """`unready` says why calls would be refused now, if they would."""
        self._on_loopback = is_loopback(settings.host)
        self._authenticator = authenticator
        self._tally = tally
        self._unready = unready
        self._metrics = functools.cache(load_metrics)
        self._console = functools.cache(load_console) if settings.console else None

    async def health(self, path: str) -> Answer:
        problem = path == "/readyz" and await self._unready()
        return Answer(503 if problem else 200, orjson.dumps({"status": problem or "ok"}), [JSON])

    def takes(self, path: str) -> bool:
        return path == METRICS_PATH or (bool(self._console) and is_console_path(path))

    async def serve(self, request: web.BaseRequest, path: str, guard: Guard) -> web.StreamResponse:
        if self._console and path != METRICS_PATH:
            return await serve_console(self._console(), guard, request)
        headers = request.headers
        # A reverse proxy on this machine connects over loopback too, and so does a rebound name.
        local = self._on_loopback and not any(name in headers for name in _FORWARDED)
        if not local or guard.objection(headers.get("Host"), None):
            secret, _ = http_request.credential(request)
            try:
                identity = await self._authenticator.identify(secret) if secret else None
            except ProxyError:
                return web.Response(status=503, text="the token cannot be checked now")
            if not identity or not identity.scopes & {"metrics", "admin"}:
                self._tally.count("bad_token" if secret else "no_token")
                status, challenge = 403 if identity else 401, {"WWW-Authenticate": 'Bearer scope="metrics"'}
                return web.Response(status=status, text="send a token with the scope metrics", headers=challenge)
        return web.Response(body=await self._metrics()(), headers={"Content-Type": _METRICS_TYPE})
