"""Presents a server that has one client and one channel, as stdio servers do, as one that has many.

A namespace's clients share an instance for each protocol version, because many open a session for
every call. A legacy client that the server may question gets an instance of its own.
"""

import asyncio
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from functools import partial

from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import (
    INVALID_REQUEST,
    UNKNOWN_SESSION,
    UNSUPPORTED_VERSION,
    Frame,
    Refusal,
    fields,
)
from mcp_audit_proxy.protocol.methods import LOG_LEVEL_KEY, MODERN_VERSION, OWN_META
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.upstreams import serving
from mcp_audit_proxy.upstreams.base import Failure, Message, Outbound, Reply, Sender, Upstream
from mcp_audit_proxy.upstreams.instance import Instance, Recipe
from mcp_audit_proxy.upstreams.link import Link, Ticket
from mcp_audit_proxy.upstreams.sessions import LOG_LEVELS, Session

MAX_SESSIONS = 1000
"""For each namespace. Many clients never end theirs, so the least recently used one makes room."""

# Some legacy servers never answer a probe. A client that is probing too can fall back at little
# cost; one that has gone straight to a call would rather wait for a slow start.
_PROBE_SECONDS = 4
_PATIENT_PROBE_SECONDS = 30
_REMEMBER_ERA_SECONDS = 600
_MAX_GREETING_BYTES = 64 << 10
_QUESTIONS = ("sampling", "elicitation", "roots")
_PROBE = frames.own_frame("server/discover", {"_meta": OWN_META}, -1)


class DuplexUpstream(Upstream):
    def __init__(self, recipe: Recipe, settings: UpstreamSettings, *, legacy_only: bool = False) -> None:
        super().__init__(recipe.name, settings)
        self._recipe = recipe
        self._isolated = settings.isolation == "session"
        self._shared: dict[tuple[str, str], Instance] = {}
        self._sessions: dict[str, OrderedDict[str, tuple[Session, Instance]]] = defaultdict(OrderedDict)
        self._legacy_until = math.inf if legacy_only else 0.0

    @property
    def children(self) -> int:
        return self._recipe.pool.size if self.settings.command else 0

    async def send(self, outbound: Outbound) -> Reply:
        frame = outbound.frame
        if frame.method is None or frame.id is None:
            if not frame.modern and outbound.session is not None:
                _pass_on(outbound, *self._session(outbound))
            return Reply(202)
        serving.check_envelope(outbound)
        if frame.modern:
            instance = self._modern_instance(outbound)
            ticket = (instance.link or await self._start_modern(instance, frame)).request(frame, outbound.edits)
            may_be_asked = False
        elif frame.method == "initialize":
            return await self._initialize(outbound)
        else:
            session, instance = self._session(outbound)
            if (edits := outbound.edits if outbound.call_id else _track_settings(outbound, session, instance)) is None:
                return Reply(message=Message(frames.parse(frames.result_frame(frame.raw_id, {}))))
            ticket = (instance.link or await instance.start()).request(frame, edits, session)
            if session.backlog:
                session.hand_backlog_to(ticket)
            may_be_asked = instance.private and not session.stream
        ticket.on_late_answer = outbound.on_late_answer
        try:
            first = await ticket.peek()
        except BaseException:
            ticket.close()
            raise
        return _reply(ticket, first, may_be_asked=may_be_asked)

    async def listen(self, sender: Sender) -> Reply:
        if sender.session is None:
            return await super().listen(sender)
        return Reply(stream=self._session(sender)[0].listen())

    async def end_session(self, sender: Sender) -> Reply:
        if sender.session is None:
            return await super().end_session(sender)
        self._forget(*self._session(sender))
        return Reply(200)

    def dismiss(self, namespace_ids: Collection[str]) -> None:
        self._recipe.pool.dismiss(namespace_ids)

    async def close(self) -> None:
        await self._recipe.pool.close()

    def _modern_instance(self, outbound: Outbound) -> Instance:
        key = ((namespace := outbound.identity.namespace).id, "")
        if not (instance := self._shared.get(key)):
            self._shared[key] = instance = Instance(self._recipe, key[0], self.alias(namespace), _PROBE, private=False)
            instance.on_welcome = partial(self._learn_era, instance)
        instance.used_at = time.monotonic()
        return instance

    async def _start_modern(self, instance: Instance, request: Frame) -> Link:
        """A legacy server might run a modern request under its own rules, so it is probed first."""
        if instance.welcome and _is_modern(instance.welcome):
            return await instance.start()
        if time.monotonic() >= self._legacy_until:
            patience = _PROBE_SECONDS if request.method == "server/discover" else _PATIENT_PROBE_SECONDS
            try:
                async with asyncio.timeout(patience - instance.starting_for()):
                    link = await instance.start()
            except TimeoutError:
                pass
            except Failure as failure:
                self.trouble = str(failure)
            else:
                if not link.closed:
                    return link
        raise Refusal(INVALID_REQUEST, f'upstream "{self.name}" has not answered as a modern server; use initialize')

    def _learn_era(self, instance: Instance, welcome: Frame | None) -> None:
        if welcome and not _is_modern(welcome):
            self._legacy_until = time.monotonic() + _REMEMBER_ERA_SECONDS
            instance.stop("is a legacy server")

    async def _initialize(self, outbound: Outbound) -> Reply:
        frame, namespace = outbound.frame, outbound.identity.namespace.id
        alias = self.alias(outbound.identity.namespace)
        if len(frame.raw) > _MAX_GREETING_BYTES:
            raise Refusal(
                INVALID_REQUEST, f"initialize is kept for restarts, so may have {_MAX_GREETING_BYTES} bytes", 413
            )
        greeting = frames.parse(splice.edit(frame.raw, outbound.edits))
        capabilities = fields(frame.params.get("capabilities"))
        key = (namespace, repr(frame.params.get("protocolVersion")))
        if self._isolated or any(capabilities.get(name) is not None for name in _QUESTIONS):
            instance = Instance(self._recipe, namespace, alias, greeting, private=True)
        elif not (instance := self._shared.get(key)):  # type: ignore[assignment]
            self._shared = {key: other for key, other in self._shared.items() if other.in_use}
            self._shared[key] = instance = Instance(self._recipe, namespace, alias, greeting, private=False)
        session = Session()
        instance.sessions.add(session)
        self._sessions[namespace][session.id] = (session, instance)
        try:
            if not instance.link:
                await instance.start()
        except BaseException:
            self._forget(session, instance)
            raise
        assert instance.welcome
        reply = Reply(message=Message(instance.welcome, {"id": frame.raw_id}))
        if instance.welcome.error_code is None:
            reply.session = session.id
            instance.used_at = time.monotonic()
            self._make_room(namespace)
        else:
            self._forget(session, instance)
        return reply

    def _session(self, sender: Sender) -> tuple[Session, Instance]:
        if sender.session is None:
            raise Refusal(INVALID_REQUEST, "send initialize first, and then its Mcp-Session-Id with each request")
        sessions = self._sessions[sender.identity.namespace.id]
        if not (found := sessions.get(sender.session)):
            raise Refusal(UNKNOWN_SESSION, "the session has ended; initialize again", 404)
        sessions.move_to_end(sender.session)
        found[1].used_at = time.monotonic()
        return found

    def _make_room(self, namespace: str) -> None:
        sessions = self._sessions[namespace]
        if len(sessions) > MAX_SESSIONS:
            for session, instance in sessions.values():
                if not session.stream and not any(ticket.owner is session for ticket in instance.tickets()):
                    self._forget(session, instance)
                    break

    def _forget(self, session: Session, instance: Instance) -> None:
        self._sessions[instance.namespace].pop(session.id, None)
        instance.sessions.discard(session)
        session.hang_up()
        if instance.private:
            instance.stop("was stopped because its session ended")


def _is_modern(welcome: Frame) -> bool:
    versions = welcome.result.get("supportedVersions")
    offered = isinstance(versions, list) and any(str(version) >= MODERN_VERSION for version in versions)
    return offered or welcome.error_code == UNSUPPORTED_VERSION


def _reply(ticket: Ticket, first: Message | None, *, may_be_asked: bool) -> Reply:
    """Answer as JSON if the result is the first thing to come back, and as a stream otherwise."""
    request = ticket.request
    if first and first.frame and first.frame.method is None:
        return Reply(serving.status_for(request, first.frame), first)
    if first and not first.frame and len(ticket.messages) == 1:
        listening = request.method == "subscriptions/listen" or LOG_LEVEL_KEY in request.meta
        ticket.streams = may_be_asked or listening or ticket.token is not None
    return Reply(stream=ticket, lone=not ticket.streams)


def _pass_on(outbound: Outbound, session: Session, instance: Instance) -> None:
    """Deliver a client's notification or answer to the process that it concerns, if that still runs."""
    frame = outbound.frame
    if not instance.link:
        return
    if frame.method == "notifications/cancelled":
        for ticket in instance.tickets():
            if ticket.owner is session and ticket.request.id == frame.params.get("requestId"):
                instance.link.cancel(ticket, frame)
    elif instance.private or frame.method not in (None, "notifications/initialized"):
        instance.link.write(splice.edit(frame.raw, outbound.edits))


def _track_settings(outbound: Outbound, session: Session, instance: Instance) -> Edits | None:
    """Keep one session's log level and subscriptions from undoing another's. None means: do not send."""
    method, params = outbound.frame.method, outbound.frame.params
    uri, level = params.get("uri"), params.get("level")
    if method == "logging/setLevel" and level in LOG_LEVELS:
        session.level = LOG_LEVELS.index(level)
        if (needed := instance.most_verbose_level()) != level:
            return splice.merge(outbound.edits, {"params": {"level": f'"{needed}"'.encode()}})
    elif method == "resources/subscribe" and isinstance(uri, str):
        session.subscriptions.add(uri)
    elif method == "resources/unsubscribe" and isinstance(uri, str):
        session.subscriptions.discard(uri)
        if any(uri in other.subscriptions for other in instance.sessions):
            return None
    return outbound.edits
