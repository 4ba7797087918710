"""No frame reaches an upstream except through here, and a call is recorded before it does."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import orjson
from msgspec.structs import astuple
from multidict import CIMultiDict

from mcp_audit_proxy.gateway import admission, notices
from mcp_audit_proxy.gateway.admission import Route
from mcp_audit_proxy.gateway.client import Answer, Caller, Sink, refusal_answer
from mcp_audit_proxy.gateway.conversations import Conversation, Conversations, Request
from mcp_audit_proxy.gateway.definitions import Definitions
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.exchange import ClientLeft, Exchange, Shared, close_call
from mcp_audit_proxy.gateway.journal import Call, Journal
from mcp_audit_proxy.gateway.release import Releaser, is_recorded_notification
from mcp_audit_proxy.gateway.task_owners import TaskOwners
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.protocol import frames, methods, splice
from mcp_audit_proxy.protocol.frames import INVALID_REQUEST, UNAVAILABLE, Frame, Refusal
from mcp_audit_proxy.tasks import Tasks, until
from mcp_audit_proxy.upstreams.base import Failure, Outbound, Sender, Upstream

_LAST_WORDS_SECONDS = 2


class Gateway:
    """Each entry point returns a whole answer, or None once it has streamed one into the sink."""

    def __init__(self, log: Log, max_calls: int) -> None:
        self._max_calls = max_calls
        self.journal = Journal(log.ledger)
        self.draining = False
        self.definitions = Definitions(log)
        self._conversations = Conversations()
        self._task_owners = TaskOwners(log, self.journal)
        releaser = Releaser(self.journal, self.definitions, self._conversations, self._task_owners)
        self._in_flight: dict[Conversation, dict[Exchange, None]] = {}
        self._shared = Shared(self.journal, releaser, self._conversations, Tasks(), self._in_flight)

    async def post(self, endpoint: Endpoint, caller: Caller, body: bytes, sink: Sink) -> Answer | None:
        """Take one frame from a client."""
        frame = to = task = None
        try:
            frame = frames.parse(body)
            to = await admission.route(endpoint, self.definitions, caller, frame)
            if frame.modern:
                caller.session_id = None
            conversation = admission.conversation_of(endpoint, caller)
            if frame.modern or frame.method == "initialize":
                caller.client = methods.client_name(frame) or caller.client
            is_request = frame.method is not None and frame.id is not None
            recorded = is_request and frame.method not in methods.UNRECORDED
            admission.require_scope(endpoint, caller, to)
            admitted = admission.admit(caller, frame, to, recorded=recorded)
            outbound = Outbound(caller.identity, conversation.session, admitted.headers, frame, admitted.edits)
            if not is_request:
                return await self._post_message(caller, to, conversation, outbound, sink)
            self._check_capacity()
            if frame.method in methods.ABOUT_TASKS:
                task = await self._task_owners.require_owner(caller.identity.namespace, to.upstream, frame)
        except Refusal as refusal:
            return await self.refuse(endpoint, caller, refusal, body, frame=frame, to=to)

        call = self.journal.new_call(caller, to.upstream.name, frame, to.tool, listed=to.listed) if recorded else None
        first_page = frame.params.get("cursor") is None
        request = Request(
            caller,
            endpoint,
            to.upstream,
            conversation,
            frame.method or "",
            frame.id,
            frame.raw_id,
            frame.modern,
            first_page,
            call,
            task=task,
        )
        if to.upstream.speaks_http and conversation.session is not None:
            outbound.edits |= self._conversations.claim_id(request)
        with Exchange(self._shared, caller, to.upstream, conversation, sink, request, call) as exchange:
            if call:
                try:
                    await self.journal.request(call, frame, outbound.edits, admitted.parent)
                except Refusal as refusal:
                    return refusal_answer(refusal, request.raw_id)
                if call.outcome == "cancelled":
                    return Answer(202)
                outbound.call_id, outbound.on_late_answer = call.id, exchange.late_answer
            elif endpoint.guests_of(caller.identity):
                endpoint.wake_guests(caller.identity)
                if frame.method == "subscriptions/listen":
                    exchange.notices = notices.notices_for(frame)
                    return await exchange.run(partial(notices.with_a_stream, to.upstream.send), outbound)
            return await exchange.run(to.upstream.send, outbound)

    async def visit(self, method: str, endpoint: Endpoint, caller: Caller, sink: Sink) -> Answer | None:
        """GET opens or resumes a legacy session's own stream, and DELETE ends the session."""
        if method not in ("GET", "DELETE"):
            return Answer(405, b"", [("Allow", "GET, POST, DELETE")])
        upstream, headers = endpoint.host_for(caller.identity), caller.headers
        try:
            admission.require_scope(endpoint, caller, Route(upstream))
            conversation = admission.conversation_of(endpoint, caller)
        except Refusal as refusal:
            return await self.refuse(endpoint, caller, refusal)
        if (resume_at := headers.get("Last-Event-ID")) is not None:
            headers = CIMultiDict(headers)
            del headers["Last-Event-ID"]
            if self._conversations.event_ids.get(conversation, resume_at.encode(errors="replace")):
                headers["Last-Event-ID"] = resume_at
        sender = Sender(caller.identity, conversation.session, headers)
        with Exchange(self._shared, caller, upstream, conversation, sink) as exchange:
            if method == "DELETE":
                return await exchange.run(upstream.end_session, sender)
            exchange.notices = notices.notices_for(None) if endpoint.merges else None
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
        to = to or Route(endpoint.host_for(caller.identity))
        call = self.journal.new_call(caller, to.upstream.name, frame, to.tool, listed=to.listed)
        recorded = await self.journal.refusal(call, refusal, body, size or len(body))
        raw_id = frame.raw_id if frame and frame.method else refusal.raw_id
        return refusal_answer(refusal, raw_id, call.id if recorded else None)

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give those in flight time to finish, and close the rest as `unknown`."""
        self.draining = True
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
        await self._shared.tasks.finish()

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

    def _exchanges(self) -> Iterator[Exchange]:
        return chain.from_iterable(self._in_flight.values())

    def _check_capacity(self) -> None:
        if self.draining:
            raise Refusal(UNAVAILABLE, "the proxy is shutting down; the call was not run", 503)
        if len(self.journal.open_calls) >= self._max_calls:
            raise Refusal(UNAVAILABLE, f"{self._max_calls} calls are already in flight (max_calls)", 503)

    async def _post_message(
        self, caller: Caller, to: Route, conversation: Conversation, outbound: Outbound, sink: Sink
    ) -> Answer | None:
        """Relay a notification, or a client's answer to an upstream's question."""
        frame, upstream, call, forwarded = outbound.frame, to.upstream, None, True
        # Without a session, an id is all that an upstream goes by, and it may be another tenant's.
        safe_to_send = conversation.session is not None
        if frame.method is None:
            question = self._conversations.questions.pop(conversation, frame.id)
            if not question and not safe_to_send:
                raise Refusal(INVALID_REQUEST, "this answers no request that was put to this caller")
            upstream, call, recorded = astuple(question) if question else (upstream, None, True)
        elif frame.method == "notifications/cancelled":
            request = self._request_of(conversation, frame.params.get("requestId"))
            upstream = request.upstream if request else upstream
            recorded = not (request and await self._cancel(request, frame))
            call = request.call if request else None
            if request and request.wire_id:
                outbound.edits = splice.merge(outbound.edits, {"params": {"requestId": orjson.dumps(request.wire_id)}})
            # A guest hears of it from its own session, under the id that it knows.
            forwarded = not upstream.is_guest and (request is not None or safe_to_send)
        else:
            recorded = is_recorded_notification(frame.method)
        if recorded:
            await self.journal.message(caller, upstream.name, call, "client", frame.raw, frame)
        answer: Answer | None = Answer(202)
        if forwarded:
            with Exchange(self._shared, caller, upstream, conversation, sink) as exchange:
                answer = await exchange.run(upstream.send, outbound)
        if call and call.outcome == "cancelled":
            self._let_go(conversation, call)
        return answer

    def _let_go(self, conversation: Conversation, call: Call) -> None:
        """Only an HTTP upstream's own stream can still bring a cancelled call's answer to its client."""
        for exchange in self._in_flight.get(conversation, ()):
            if exchange.call is call and exchange.upstream.speaks_http:
                exchange.reconsider()
            elif exchange.call is call:
                exchange.stop(ClientLeft())

    def _request_of(self, conversation: Conversation, request_id: Any) -> Request | None:
        for exchange in reversed(self._in_flight.get(conversation, {})):
            if exchange.request and not exchange.request.modern and exchange.request.id == request_id:
                return exchange.request
        return self._conversations.resumable.get(conversation, request_id) if type(request_id) in (int, str) else None

    async def _cancel(self, request: Request, notice: Frame) -> bool:
        """Close a call as cancelled, unless it has ended or cannot be stopped."""
        if not (call := request.call) or call.outcome != "pending" or not request.upstream.interruptible:
            return False
        await self.journal.result(call, "cancelled", notice.raw, {"reason": "the client cancelled it"})
        return True
