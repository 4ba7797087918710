"""What one namespace knows of one guest: its session and its lists, cached until it announces a change."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256

import orjson
import structlog

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.gateway.definitions import Definitions, listed_tools
from mcp_audit_proxy.gateway.guest_session import Forgotten, GuestSession, GuestStream
from mcp_audit_proxy.protocol import splice
from mcp_audit_proxy.protocol.frames import METHOD_NOT_FOUND, Frame, Refusal, fields
from mcp_audit_proxy.protocol.methods import LISTS
from mcp_audit_proxy.tasks import Tasks
from mcp_audit_proxy.upstreams.base import Failure, Upstream

log = structlog.get_logger()

MAX_NAME_LENGTH = 64
_ILLEGAL = re.compile(r"[^A-Za-z0-9_.-]")
_MAX_PAGES = 200
_FETCH_SECONDS = 200
_RETRY_SECONDS = 3
# How long a list is trusted, with and without a stream on which a change would be announced.
_WATCHED_SECONDS, _UNWATCHED_SECONDS = 900, 30


def public_name(upstream: str, name: str) -> str:
    """`upstream__name`, or a stable stand-in if models would refuse that."""
    whole = f"{upstream}__{name}"
    if len(whole) <= MAX_NAME_LENGTH and not _ILLEGAL.search(whole):
        return whole
    return f"{_ILLEGAL.sub('_', whole)[: MAX_NAME_LENGTH - 9]}_{sha256(whole.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Listing:
    names: dict[str, str] = field(default_factory=dict)
    """The guest's own name for each public one."""
    texts: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class Hooks:
    definitions: Definitions
    tasks: Tasks
    changed: Callable[[str, str], None]
    """Told the namespace's id and the list that has changed."""
    health: Callable[[str, str], None]
    """Told the upstream's name and its state."""


class GuestView:
    def __init__(self, upstream: Upstream, identity: Identity, hooks: Hooks) -> None:
        self._upstream = upstream
        self._identity = identity
        self._hooks = hooks
        self.session: GuestSession | None = None
        self.instructions: str | None = None
        self.lists = dict.fromkeys(LISTS, Listing())
        self.shown = False
        """Whether a client has seen the lists, and so must be told when they change."""
        self.used_at = time.monotonic()
        self.users = 0
        self.fetching: asyncio.Task[None] | None = None
        self.fetching_since = 0.0
        self.failure: Refusal | None = None
        self.offers: list[str] = []
        self._fresh_until = 0.0
        self._announces = False
        self._announced = False
        self._watching: asyncio.Task[None] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.used_at = time.monotonic()

    def refresh_if_due(self) -> None:
        self.used_at = time.monotonic()
        if self.used_at >= self._fresh_until:
            self.refresh()

    def refresh(self) -> asyncio.Task[None]:
        if not self.fetching:
            self.fetching_since = time.monotonic()
            self.fetching = self._hooks.tasks.spawn(self._fetch())
        return self.fetching

    async def connected(self) -> GuestSession:
        """Raises Refusal."""
        self.used_at = time.monotonic()
        if not self.session:
            await asyncio.wait([self.refresh()])
        if not self.session:
            raise Failure(str(self.failure or f'upstream "{self._upstream.name}" is not connected'), ran=False)
        return self.session

    def forget(self, session: GuestSession) -> None:
        if self.session is session:
            self.session, self._fresh_until = None, 0
            if self._watching:
                self._watching.cancel()
                self._watching = None

    async def close(self) -> None:
        if self.fetching:
            self.fetching.cancel()
        if session := self.session:
            self.forget(session)
            await session.end()

    def _notice(self, _: str) -> None:
        self._announced = True
        self.refresh()

    async def _fetch(self) -> None:
        lists, name = dict.fromkeys(LISTS, Listing()), self._upstream.name
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                try:
                    lists |= await self._read_lists()
                except Forgotten:
                    lists |= await self._read_lists()
            self.failure = None
        except Refusal as refusal:
            self.failure = refusal
        except TimeoutError:
            self.failure = Failure(f'upstream "{name}" did not answer', ran=False)
        finally:
            self.fetching = None
        trusted = _RETRY_SECONDS if self.failure else _WATCHED_SECONDS if self._watching else _UNWATCHED_SECONDS
        self._fresh_until = time.monotonic() + trusted
        self._hooks.health(name, f"down: {self.failure}" if self.failure else "up")
        before, self.lists = self.lists, lists
        for kind in LISTS:
            if self.shown and lists[kind] != before[kind]:
                self._hooks.changed(self._identity.namespace.id, kind)

    async def _read_lists(self) -> dict[str, Listing]:
        session = self.session or await self._open()
        if self._announces and not self._watching:
            self._watching = self._hooks.tasks.spawn(self._watch(session))
        try:
            # A change that is announced while the lists are being read may have been missed by them.
            for _ in range(3):
                self._announced = False
                lists = {kind: await self._read_list(session, kind) for kind in self.offers}
                if not self._announced:
                    break
        except Forgotten:
            self.forget(session)
            raise
        return lists

    async def _open(self) -> GuestSession:
        session = GuestSession(self._upstream, self._identity, self._notice)
        welcome = await session.open()
        await self._hooks.definitions.see_opening(self._identity.namespace, self._upstream.name, welcome)
        capabilities, text = fields(welcome.result.get("capabilities")), welcome.result.get("instructions")
        self.offers = [kind for kind in LISTS if capabilities.get(kind) is not None]
        self.instructions = text if isinstance(text, str) else None
        self.session = session
        self._announces = any(fields(capabilities[kind]).get("listChanged") for kind in self.offers)
        return session

    async def _read_list(self, session: GuestSession, kind: str) -> Listing:
        upstream, listing = self._upstream, Listing()
        cursors: list[object] = [None]
        while len(cursors) <= _MAX_PAGES:
            page = await session.ask(f"{kind}/list", {} if cursors[-1] is None else {"cursor": cursors[-1]})
            if page.error_code not in (None, METHOD_NOT_FOUND):
                if kind == "tools" or "tools" not in self.offers:
                    raise Failure(f'upstream "{upstream.name}" refused to list its {kind}', ran=False)
                log.warning(f"it refused to list its {kind}", upstream=upstream.name)
            if kind == "tools":
                namespace = self._identity.namespace
                await self._hooks.definitions.see_tools(namespace, upstream, page, cursors[-1])
            self._add_page(listing, page, kind)
            if (cursor := page.result.get("nextCursor")) is None:
                return listing
            if cursor in cursors:
                break
            cursors.append(cursor)
        log.warning(f"its list of {kind} repeats a cursor or never ends, and was cut short", upstream=upstream.name)
        return listing

    def _add_page(self, listing: Listing, page: Frame, kind: str) -> None:
        for name, text in listed_tools(page, kind):
            if name is None:
                continue
            if (public := public_name(self._upstream.name, name)) not in listing.names:
                listing.names[public] = name
                # `execution` offers to run a tool as a task, which only the primary's can.
                listing.texts.append(splice.edit(text, {"name": orjson.dumps(public), "execution": None}))

    async def _watch(self, session: GuestSession) -> None:
        stream = None
        try:
            if opened := await session.notices():
                stream = GuestStream(session, opened)
                while await stream.next():
                    pass
            else:
                self._announces = False
        except Refusal:
            pass
        finally:
            if stream:
                stream.close()
        # A change may now go unheard. The next list reads them again, and listens again.
        self._watching = None
        self._fresh_until = min(self._fresh_until, time.monotonic() + (0 if self._announces else _UNWATCHED_SECONDS))
