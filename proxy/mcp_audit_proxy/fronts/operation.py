"""The paths for operators: health, metrics and the console. What serves the last two is loaded when first asked."""

import functools
from collections.abc import Awaitable, Callable

import orjson

from mcp_audit_proxy.access.authenticator import Authenticator
from mcp_audit_proxy.access.tally import Tally
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts import http_request
from mcp_audit_proxy.fronts.connection import Handler, Request
from mcp_audit_proxy.fronts.guard import Guard
from mcp_audit_proxy.gateway.client import JSON, Answer
from mcp_audit_proxy.hosts import is_loopback
from mcp_audit_proxy.settings import Settings

HEALTH_PATHS = ("/healthz", "/readyz")
METRICS_PATH, CONSOLE_PATH = "/metrics", "/ui"
_FORWARDED = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP")
_TEXT = ("Content-Type", "text/plain; charset=utf-8")
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def serve_console(console: Handler, guard: Guard, request: Request) -> Answer | None:
    """The console checks the Origin of its forms itself, and lets no other page read an answer."""
    if not is_console_path(request.path):
        return Answer(303, b"", [("Location", f"{CONSOLE_PATH}/")])
    if objection := guard.objection(request.headers.get("Host"), None):
        return Answer(403, objection[1].encode(), [_TEXT])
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

    async def serve(self, request: Request, path: str, guard: Guard) -> Answer | None:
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
                return Answer(503, b"the token cannot be checked now", [_TEXT])
            if not identity or not identity.scopes & {"metrics", "admin"}:
                self._tally.count("bad_token" if secret else "no_token")
                status, challenge = 403 if identity else 401, ("WWW-Authenticate", 'Bearer scope="metrics"')
                return Answer(status, b"send a token with the scope metrics", [_TEXT, challenge])
        return Answer(200, await self._metrics()(), [("Content-Type", _METRICS_TYPE)])
