"""Routes the console's requests. Only its static files and the sign-in form are served without a viewer."""

import re
from collections.abc import Awaitable, Callable
from importlib.resources import files
from urllib.parse import parse_qsl

import structlog

from mcp_audit_proxy.console import call, calls, inventory, memory, overview, pages
from mcp_audit_proxy.console.viewer import Door, Identify, NotSignedIn, Problem, Viewer, explained, require_own_origin
from mcp_audit_proxy.console.visit import Parts, Visit
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts import http_request
from mcp_audit_proxy.fronts.connection import Request
from mcp_audit_proxy.fronts.operation import CONSOLE_PATH
from mcp_audit_proxy.gateway.client import Answer
from mcp_audit_proxy.protocol.frames import Refusal

logger = structlog.get_logger()

_MAX_FORM_BYTES = 64 << 10
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_ROUTES: list[tuple[str, str, Callable[..., Awaitable[Answer | None]]]] = [
    ("GET", "", overview.overview),
    ("GET", "calls", calls.calls),
    ("GET", "calls/([^/]+)", call.call),
    ("GET", "calls/([^/]+)/receipt", call.receipt),
    ("POST", "calls/([^/]+)/reveal", call.reveal),
    ("GET", "calls/([^/]+)/session", call.session),
    ("GET", "memory", memory.memories),
    ("GET", "memory/fact", memory.fact),
    ("GET", "tools", inventory.tools),
    ("GET", "tokens", inventory.tokens),
]


class Console:
    def __init__(self, parts: Parts, identify: Identify) -> None:
        self._parts = parts
        self._door = Door(parts.log.namespaces.system, identify)

    async def handle(self, request: Request) -> Answer | None:
        rest = request.path.removeprefix(CONSOLE_PATH)
        root = "../" * (rest.count("/") - 1) or "./" if rest else f"{CONSOLE_PATH[1:]}/"
        links, viewer = pages.Links(root, page := rest.strip("/"), request.query), None
        if page in _STATIC:
            content = files(__package__).joinpath("static", page).read_bytes()
            return Answer(200, content, pages.headers(_STATIC[page], {"Cache-Control": "max-age=300"}))
        try:
            if request.method != "GET":
                require_own_origin(request)
            if page in ("sign-in", "sign-out"):
                return await self._sign(request, links)
            viewer = await self._door.viewer_of(request)
            for method, pattern, show in _ROUTES:
                if request.method == method and (found := re.fullmatch(pattern, page)):
                    return await show(Visit(self._parts, request, viewer, links), *found.groups())
            raise Problem(404, "There is no such page.")
        except NotSignedIn as problem:
            return _form(problem, links, links.here().removeprefix(root))
        except Problem as problem:
            return _told(problem, links, viewer)
        except ProxyError as error:
            logger.error("a page could not be shown", reason=str(error))
            return _told(explained(error, viewer), links, viewer)
        except Exception:
            logger.exception("a page failed")
            return _told(Problem(500, "This page failed.", "The proxy's log says why."), links, viewer)

    async def _sign(self, request: Request, links: pages.Links) -> Answer:
        """The browser is sent on, so that reloading the page does not send the token again."""
        try:
            form = dict(parse_qsl((await http_request.read(request, _MAX_FORM_BYTES)).decode(errors="replace")))
        except Refusal:
            raise Problem(400, "That form is too large, or was cut short.") from None
        onward = form.get("next", "")
        # Only a page of this console.
        onward = onward if re.fullmatch(r"([\w-]+/?){0,3}+(\?[!-~]*)?", onward, re.ASCII) else ""
        headers = {"Location": links.root + onward}
        if request.method == "POST":
            secret = None
            try:
                if links.page == "sign-in":
                    await self._door.admit(secret := form.get("token", "").strip().removeprefix("Bearer ").strip())
                headers["Set-Cookie"] = self._door.cookie(request, secret)
            except NotSignedIn as problem:
                return _form(problem, links, onward)
        return pages.html("", 303, headers)


def _form(problem: Problem, links: pages.Links, onward: str) -> Answer:
    text = pages.render("sign_in", link=links, viewer=None, problem=problem, onward=onward)
    return pages.html(text, problem.status, {"WWW-Authenticate": 'Bearer realm="mcp-audit-proxy"'})


def _told(problem: Problem, links: pages.Links, viewer: Viewer | None) -> Answer:
    return pages.html(pages.render("problem", link=links, viewer=viewer, problem=problem), problem.status)
