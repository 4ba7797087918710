"""An upstream whose tools and prompts are offered beside the primary's. A dead or slow one costs only its own."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import orjson

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.gateway.guest_session import Forgotten, GuestSession, GuestStream
from mcp_audit_proxy.gateway.guest_view import GuestView, Hooks
from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import Frame
from mcp_audit_proxy.protocol.methods import LOG_LEVEL_KEY, OWN_META
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Failure, Message, Outbound, Reply, Stream, Upstream

# One request waits less than the 5 s that some clients allow. A guest that is still starting gets two such waits.
WAIT_SECONDS, _START_SECONDS = 4, 8
_RETRY_WAIT_SECONDS = 1
_TO_MODERN: Edits = {key: orjson.dumps(value) for key, value in OWN_META.items()}
_TO_LEGACY: Edits = dict.fromkeys([*OWN_META, LOG_LEVEL_KEY])


class Guest(Upstream):
    is_guest = True

    def __init__(self, upstream: Upstream, hooks: Hooks) -> None:
        super().__init__(upstream.name, upstream.settings)
        self._upstream = upstream
        self._hooks = hooks
        self._views: dict[str, GuestView] = {}

    def view(self, identity: Identity) -> GuestView:
        if not (view := self._views.get(identity.namespace.id)):
            self._views[identity.namespace.id] = view = GuestView(self._upstream, identity, self._hooks)
        return view

    async def own_name(self, identity: Identity, kind: str, public: str) -> str:
        view = self.view(identity)
        if public not in view.lists[kind].names:
            await settle([self], identity)
        return view.lists[kind].names.get(public) or public.removeprefix(f"{self.name}__")

    async def send(self, outbound: Outbound) -> Reply:
        view = self.view(outbound.identity)
        with view.in_use():
            try:
                return await self._call(view, outbound)
            except Forgotten:
                return await self._call(view, outbound)

    async def tend(self, idle_seconds: float, is_listening: Callable[[str], bool]) -> None:
        """Keep the lists of namespaces whose clients await changes fresh, and let the others' sessions go."""
        for namespace_id, view in list(self._views.items()):
            if is_listening(namespace_id):
                view.refresh_if_due()
            elif not view.users and time.monotonic() - view.used_at > idle_seconds:
                await self._views.pop(namespace_id).close()

    async def close(self) -> None:
        await asyncio.gather(*(view.close() for view in self._views.values()))

    def report_slow(self) -> None:
        self._hooks.health(self.name, "slow: it has not answered yet")

    async def _call(self, view: GuestView, outbound: Outbound) -> Reply:
        session, request = view.session or await view.connected(), outbound.frame
        params: Edits = {"task": None} if "task" in request.params else {}
        if session.modern or request.modern:
            params["_meta"] = _TO_MODERN if session.modern else _TO_LEGACY
        edits = splice.merge(outbound.edits, {"params": params}) if params else outbound.edits
        abandon = None
        if self._upstream.speaks_http and not session.modern:
            # All of the namespace's clients share this session, and closing a stream does not cancel in it.
            edits = {**edits, "id": b"%d" % (number := next(session.ids))}
            abandon = partial(self._cancel, session, number)
        frame = frames.parse(splice.edit(request.raw, edits))
        known = self._hooks.definitions.known.get((outbound.identity.namespace.id, self.name))
        try:
            reply = await session.send(
                frame, known.mirrors.get(frame.params.get("name", ""), {}) if known else {}, outbound
            )
        except Forgotten:
            view.forget(session)
            raise
        except asyncio.CancelledError:
            if abandon:
                abandon()
            raise
        if reply.stream:
            return Reply(stream=_CallStream(view, session, reply.stream, request, abandon), lone=reply.lone)
        if not reply.message or not reply.message.frame:
            raise Failure(f'upstream "{self.name}" answered with HTTP {reply.status}', ran=reply.status // 100 != 4)
        return Reply(message=_for_client(request, reply.message.frame))

    def _cancel(self, session: GuestSession, number: int) -> None:
        self._hooks.tasks.spawn(session.tell(frames.own_frame("notifications/cancelled", {"requestId": number})))


async def settle(guests: Sequence[Guest], identity: Identity) -> None:
    """Bring the guests' lists up to date, waiting only so long for any of them."""
    began = time.monotonic()
    views = [guest.view(identity) for guest in guests]
    for view in views:
        view.refresh_if_due()
    for guest, view in zip(guests, views, strict=True):
        if view.fetching:
            patience = _RETRY_WAIT_SECONDS if view.failure else _START_SECONDS
            deadline = min(began + WAIT_SECONDS, view.fetching_since + patience)
            await asyncio.wait([view.fetching], timeout=max(0, deadline - time.monotonic()))
            if view.fetching and not view.failure:
                guest.report_slow()


def _for_client(request: Frame, response: Frame) -> Message:
    edits: Edits = {"id": request.raw_id}
    if request.modern and response.error_code is None and "resultType" not in response.result:
        edits["result"] = {"resultType": b'"complete"'}
    elif not request.modern and response.result.get("resultType", "complete") != "complete":
        reason = "the tool needs more input, which a legacy client can give only at the upstream's own URL"
        raise Failure(reason, ran=True, withheld=response.raw)
    return Message(response, edits)


class _CallStream(GuestStream):
    def __init__(
        self, view: GuestView, session: GuestSession, stream: Stream, request: Frame, abandon: Callable[[], None] | None
    ) -> None:
        super().__init__(session, stream)
        self._request = request
        self._abandon = abandon
        self._held = ExitStack()
        self._held.enter_context(view.in_use())

    async def next(self) -> Message | None:
        wants_logs = not self._request.modern or LOG_LEVEL_KEY in self._request.meta
        while (message := await super().next()) and (frame := message.frame):
            if frame.method is None:
                return _for_client(self._request, frame)
            if frame.method == "notifications/progress" or (frame.method == "notifications/message" and wants_logs):
                return message
        return None

    def close(self) -> None:
        super().close()
        self._held.close()
        if self._abandon and not self.answered:
            self._abandon()
