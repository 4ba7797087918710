"""No frame reaches an upstream except through here, and a call is recorded before it does."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from multidict import CIMultiDict

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.access.limits import Limited, Limiter, Release, SharedLimiter
from mcp_audit_proxy.access.tally import Tally
from mcp_audit_proxy.gateway import admission, notices
from mcp_audit_proxy.gateway.admission import Route
from mcp_audit_proxy.gateway.capacity import Capacity
from mcp_audit_proxy.gateway.client import Answer, Caller, Sink, refusal_answer
from mcp_audit_proxy.gateway.conversations import Conversation, Conversations, Request
from mcp_audit_proxy.gateway.definitions import Definitions
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.exchange import Exchange, Shared, close_call
from mcp_audit_proxy.gateway.journal import Journal
from mcp_audit_proxy.gateway.messages import Messages
from mcp_audit_proxy.gateway.release import Releaser
from mcp_audit_proxy.gateway.shared_conversations import SharedConversations
from mcp_audit_proxy.gateway.task_owners import TaskOwners
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.protocol import frames, methods
from mcp_audit_proxy.protocol.frames import Frame, Refusal
from mcp_audit_proxy.settings import Limit
from mcp_audit_proxy.tasks import Tasks, until
from mcp_audit_proxy.upstreams.base import Failure, Outbound, Sender, Upstream

_LAST_WORDS_SECONDS = 2
_POLL_SECONDS = 0.25


class Gateway:
    """Each entry point returns a whole answer, or None once it has streamed one into the sink."""

    def __init__(self, log: Log, max_calls: int) -> None:
        self.journal = Journal(log.ledger)
        self.tally = Tally(log)
        self.capacity = Capacity(max_calls, self.journal.open_calls, self._callers)
        self.board = log.board
        self._limiter = SharedLimiter(log.board) if log.board else Limiter()
        self.definitions = Definitions(log)
        self._conversations = SharedConversations(log, log.board) if log.board else Conversations()
        self._task_owners = TaskOwners(log, self.journal)
        releaser = Releaser(self.journal, self.definitions, self._conversations, self._task_owners)
        self._in_flight: dict[Conversation, dict[Exchange, None]] = {}
        self._shared = Shared(self.journal, releaser, self._conversations, Tasks(), self._in_flight)
        self._messages = Messages(self._shared)
        self._chores = Tasks()
        if log.board:
            self._chores.every(_POLL_SECONDS, self._messages.hear_cancellations)

    async def post(self, endpoint: Endpoint, caller: Caller, body: bytes, sink: Sink) -> Answer | None:
        """Take one frame from a client: admit it, record it, and hand it to an exchange."""
        frame = to = release = call = None
        try:
            frame = frames.parse(body)
            to = await admission.route(endpoint, self.definitions, caller, frame)
            cleared = admission.clear(endpoint, caller, frame, to)
            conversation, upstream, method = cleared.conversation, to.upstream, frame.method
            if method is None or frame.id is None:
                outbound = admission.admit(caller, conversation, frame, to, recorded=False)
                return await self._messages.relay(caller, upstream, conversation, outbound, sink)
            recorded, cursor = method not in methods.UNRECORDED, frame.params.get("cursor")
            outbound = admission.admit(caller, conversation, frame, to, recorded=recorded)
            request = Request(
                caller, endpoint, upstream, conversation, method, frame.id, frame.raw_id, frame.modern, cursor
            )
            if cursor is not None or method in methods.ABOUT_TASKS:
                await self._check_handles(request, frame)
            self.capacity.check(caller.identity)
            if recorded and cleared.limits:
                release = await self._charge(request, cleared.limits, outbound.parent)
        except Refusal as refusal:
            return await self.refuse(endpoint, caller, refusal, body, frame=frame, to=to)
        if recorded:
            request.call = call = self.journal.new_call(caller, upstream, frame, to.tool, listed=to.listed)
        with Exchange(self._shared, caller, upstream, conversation, sink, request, call, release) as exchange:
            try:
                if upstream.speaks_http and conversation.session is not None:
                    outbound.edits |= await self._conversations.claim_id(request)
                if call:
                    parent = request.task.id if request.task else outbound.parent or caller.parent
                    await self.journal.request(call, frame, outbound.edits, parent)
            except Refusal as refusal:
                return refusal_answer(refusal, request.raw_id)
            if not call:
                return await _run_unrecorded(exchange, request, outbound)
            if call.outcome == "cancelled":
                return Answer(202)
            outbound.call_id, outbound.label, outbound.on_late_answer = call.id, caller.label, exchange.late_answer
            return await exchange.run(upstream.send, outbound)

    async def _check_handles(self, request: Request, frame: Frame) -> None:
        """A task or a cursor must be the caller's own."""
        namespace = request.caller.identity.namespace
        if request.method in methods.ABOUT_TASKS:
            request.task = await self._task_owners.require_owner(namespace, request.upstream, frame)
        if request.cursor is not None:
            await self._conversations.check_cursor(namespace, request.upstream, request.cursor)

    async def _charge(self, request: Request, limits: Sequence[Limit], parent: str | None) -> Release | None:
        """A caller at its limit can still stop a task, and finish a call that has asked it for input."""
        request.limits = limits
        if request.method == "tasks/cancel" and request.task and request.task.outcome == "task":
            return None
        paid_under = parent and await self._conversations.take_round(request.conversation, parent)
        return await self._limiter.take(request.caller.identity.tenant.id, limits, paid=paid_under == repr(limits))

    async def visit(self, method: str, endpoint: Endpoint, caller: Caller, sink: Sink) -> Answer | None:
        """GET opens or resumes a legacy session's own stream, and DELETE ends the session."""
        if method not in ("GET", "DELETE"):
            return Answer(405, b"", [("Allow", "GET, POST, DELETE")])
        upstream, headers = endpoint.host_for(caller.identity), caller.headers
        try:
            admission.permit(endpoint, caller.identity, upstream, None, calls=False)
            conversation = admission.conversation_of(endpoint, caller)
            if (resume_at := headers.get("Last-Event-ID")) is not None:
                headers = CIMultiDict(headers)
                del headers["Last-Event-ID"]
                if await self._conversations.knows_event(conversation, resume_at.encode(errors="replace")):
                    headers["Last-Event-ID"] = resume_at
        except Refusal as refusal:
            return await self.refuse(endpoint, caller, refusal)
        sender = Sender(caller.identity, conversation.session, headers)
        with Exchange(self._shared, caller, upstream, conversation, sink, endpoint=endpoint) as exchange:
            if method == "DELETE":
                return await exchange.run(upstream.end_session, sender)
            exchange.notices = notices.notices_for(None) if endpoint.merges or upstream.settings.pin else None
            if endpoint.guests_of(caller.identity):
                return await exchange.run(partial(notices.with_a_stream, upstream.listen), sender)
            return await exchange.run(upstream.listen, sender)

    async def refuse(
        self,
        endpoint: Endpoint,
        caller: Caller,
        refusal: Refusal,
        body: bytes = b"",
        *,
        size: int | None = None,
        frame: Frame | None = None,
        to: Route | None = None,
    ) -> Answer:
        """Record a refusal and word it. `size` is for a frame too large to have been kept."""
        with suppress(Refusal):
            admission.conversation_of(endpoint, caller)
        identity, raw_id = caller.identity, frame.raw_id if frame and frame.method else refusal.raw_id
        to = to or Route(endpoint.host_for(identity))
        try:
            if isinstance(refusal, Limited):
                raise refusal
            # A refusal is a record too, so it counts against the caller's limits.
            limits = endpoint.policy.limits_for(identity, to.upstream.name, to.tool or "")
            await self._limiter.take(identity.tenant.id, limits, runs=False)
        except Refusal:
            self.tally.count("limited", identity.tenant)
            return refusal_answer(refusal, raw_id)
        call = self.journal.new_call(caller, to.upstream, frame, to.tool, listed=to.listed)
        # Unless it names a known tool, it may have been meant for one whose frames are not kept.
        call.hides_frames |= endpoint.hides_frames and not to.listed
        recorded = await self.journal.refusal(call, refusal, body, size or len(body))
        return refusal_answer(refusal, raw_id, call.id if recorded else None)

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give those in flight time to finish, and close the rest as `unknown`."""
        self.capacity.draining = True
        await until(lambda: not self.journal.open_calls, seconds)
        reason = "the proxy is shutting down"
        for exchange in self._exchanges():
            exchange.stop(Failure(reason, ran=exchange.call is not None))
        await until(lambda: not self._in_flight, _LAST_WORDS_SECONDS)
        await self._shared.tasks.cancel()
        for call in list(self.journal.open_calls.values()):
            if call.outcome == "pending":
                await close_call(self.journal, call, Failure(reason, ran=True))

    async def finish(self) -> None:
        """Wait for the records of answers that came while the upstreams were closing."""
        await self._chores.cancel()
        await self._shared.tasks.finish()
        await self.journal.finish()
        await self._limiter.close()
        await self.tally.close()

    def announce(self, namespace_id: str | None, kind: str) -> None:
        """Tell one namespace's clients, or all, that the guests' tools or prompts have changed."""
        for conversation, exchanges in self._in_flight.items():
            for exchange in exchanges if namespace_id in (None, conversation.namespace_id) else ():
                if exchange.notices:
                    self._shared.tasks.spawn(exchange.announce(f"notifications/{kind}/list_changed"))

    def listening_namespaces(self) -> set[str]:
        return {key.namespace_id for key, exchanges in self._in_flight.items() if any(one.notices for one in exchanges)}

    def is_awaiting(self, upstreams: Collection[Upstream]) -> bool:
        """Is any request to these upstreams still to be answered?"""
        asked = (one.request for one in self._exchanges() if one.request and one.upstream in upstreams)
        return any(request.method != "subscriptions/listen" and not request.answered for request in asked)

    def end_streams(self, upstreams: Collection[Upstream]) -> None:
        for exchange in self._exchanges():
            if exchange.upstream in upstreams:
                exchange.stop(Failure("the upstream's settings have changed", ran=False))

    def _callers(self) -> Iterator[Identity]:
        return (one.request.caller.identity for one in self._exchanges() if one.request and one.call)

    def _exchanges(self) -> Iterator[Exchange]:
        return chain.from_iterable(self._in_flight.values())


async def _run_unrecorded(exchange: Exchange, request: Request, outbound: Outbound) -> Answer | None:
    """These come before a client's calls, so the guests start now. A subscription also hears of their changes."""
    endpoint, identity, send = request.endpoint, request.caller.identity, request.upstream.send
    endpoint.wake_guests(identity)
    if request.method == "subscriptions/listen":
        if endpoint.guests_of(identity):
            exchange.notices = notices.notices_for(outbound.frame)
            return await exchange.run(partial(notices.with_a_stream, send), outbound)
        if request.upstream.settings.pin:
            exchange.notices = notices.notices_for(outbound.frame)
    return await exchange.run(send, outbound)
