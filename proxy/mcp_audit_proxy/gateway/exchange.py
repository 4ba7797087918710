"""One trip to an upstream and back. However it ends, its call gets a closing record that is true.

A modern client cancels by leaving. A legacy one does not, so its call is read to the end.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog
from msgspec import Struct, structs

from mcp_audit_proxy.access.limits import Release
from mcp_audit_proxy.gateway import handles, notices
from mcp_audit_proxy.gateway.client import CALL_ID_HEADER, JSON, Answer, Caller, Sink, refusal_answer
from mcp_audit_proxy.gateway.conversations import Conversation, Conversations, Request
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.journal import Call, Journal
from mcp_audit_proxy.gateway.release import Releaser
from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import UPSTREAM_FAILED, Frame, Refusal
from mcp_audit_proxy.protocol.methods import ACKNOWLEDGED
from mcp_audit_proxy.tasks import Tasks
from mcp_audit_proxy.upstreams.base import Failure, Message, Outbound, Reply, Stream, Upstream

T = TypeVar("T")
log = structlog.get_logger()

# How long an upstream is still read for a call that no client is waiting for.
_ABANDONED_SECONDS = 3600
_CANCELLED_SECONDS = 60
# How long a call whose stream broke stays `pending`. A later result still replaces `unknown`.
_RESUME_SECONDS = 20


class ClientLeft(Refusal):
    def __init__(self) -> None:
        super().__init__(UPSTREAM_FAILED, "the client closed its connection", 200)


@dataclass(frozen=True)
class Shared:
    """What all exchanges of one gateway use."""

    journal: Journal
    releaser: Releaser
    conversations: Conversations
    tasks: Tasks
    in_flight: dict[Conversation, dict["Exchange", None]]
    """The exchanges of each conversation, oldest first."""


class Exchange(Struct, eq=False):
    _shared: Shared
    _caller: Caller
    upstream: Upstream
    _conversation: Conversation
    _sink: Sink
    request: Request | None = None
    call: Call | None = None
    _release_limits: Release | None = None
    endpoint: Endpoint | None = None
    """For a session's own stream, on which answers to other requests may be resumed."""
    notices: Mapping[str, bytes] | None = None
    """What this stream is to be told when a guest's lists change."""
    _stopped: Refusal | None = None
    _waiting: asyncio.Task[Any] | None = None
    _timer: asyncio.TimerHandle | None = None
    _streaming: bool = False
    _resumable: bool = False
    _must_deliver: bool = False
    _takes_notices: bool = False

    def __enter__(self) -> "Exchange":
        self._shared.in_flight.setdefault(self._conversation, {})[self] = None
        return self

    def __exit__(self, *_: object) -> None:
        if self._release_limits:
            self._release_limits()
            self._release_limits = None
        exchanges = self._shared.in_flight[self._conversation]
        del exchanges[self]
        if not exchanges:
            del self._shared.in_flight[self._conversation]

    async def run(self, ask: Callable[[Any], Awaitable[Reply]], question: Any) -> Answer | None:
        """Ask the upstream and relay its reply. Return None if that was streamed."""
        request, seconds = self.request, self.upstream.timeout_seconds
        # A notification is delivered even if its sender does not wait, as after a cancellation.
        self._must_deliver = not request and isinstance(question, Outbound)
        self._sink.on_gone = self.reconsider
        if self._sink.gone:
            self.reconsider()
        if seconds and request and request.method != "subscriptions/listen":
            self._stop_in(seconds, f'upstream "{self.upstream.name}" did not answer within {seconds:g} s')
        try:
            reply = await self._wait(ask, question)
            if reply.stream is None:
                return await self._relay_whole(reply)
            try:
                await self._relay_stream(reply, reply.stream)
            finally:
                reply.stream.close()
            return None
        except Refusal as refusal:
            return await self._fail(refusal)
        except Exception:
            log.exception("a call failed", upstream=self.upstream.name)
            return await self._fail(Failure("the proxy failed; see its log", ran=True, withheld=b""))
        finally:
            self._sink.on_gone, self._takes_notices = None, False
            if self._timer:
                self._timer.cancel()
            if request and request.answered and self.upstream.speaks_http:
                self._shared.conversations.answered(request, resumable=self._resumable)

    def stop(self, why: Refusal) -> None:
        """Stop waiting for the upstream. A record that is being written is left to finish."""
        if (self.upstream.interruptible or not self.call) and not self._stopped:
            self._stopped = why
            if self._waiting:
                self._waiting.cancel()

    def reconsider(self) -> None:
        """Decide how much longer to read, now that the client has left or cancelled."""
        request, call = self.request, self.call
        if not self._sink.gone or self._must_deliver:
            return
        if not request or not call or request.modern or request.answered:
            self.stop(ClientLeft())
        else:
            seconds = _CANCELLED_SECONDS if call.outcome == "cancelled" else _ABANDONED_SECONDS
            self._stop_in(seconds, "the client left, and the upstream never answered")

    async def announce(self, method: str) -> None:
        if self._takes_notices and self.notices and method in self.notices:
            await self._sink.send(self.notices[method], None)

    def late_answer(self, message: Message) -> None:
        """Record the answer to a call that was given up, since it says what really happened."""
        if self.request and self.call and message.frame and not self.request.answered:
            answer = self._shared.releaser.answer(self.request, message.frame, {}, late=True)
            self._shared.tasks.spawn(_unless_refused(answer))

    def _stop_in(self, seconds: float, reason: str) -> None:
        loop = asyncio.get_running_loop()
        if self._timer:
            if self._timer.when() <= loop.time() + seconds:
                return
            self._timer.cancel()
        self._timer = loop.call_later(seconds, lambda: self.stop(Failure(reason, ran=True)))

    async def _wait(self, step: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        if self._stopped:
            raise self._stopped
        self._waiting = task = asyncio.current_task()
        try:
            return await step(*arguments)
        except asyncio.CancelledError:
            if self._stopped and task and not task.uncancel():
                raise self._stopped from None
            raise
        finally:
            self._waiting = None

    def _headers(self, reply: Reply) -> list[tuple[str, str]]:
        headers = list(reply.headers)
        if self.call:
            headers.append((CALL_ID_HEADER, self.call.id))
        if reply.session is not None:
            session_id = self._caller.session_id
            if session_id is None or reply.session != self._conversation.session:
                caller = self._caller
                session_id = handles.bind_session(
                    caller.identity.namespace, self._conversation.host, reply.session, caller.client
                )
                # What follows on this stream belongs to the session that it has just opened.
                self.__exit__()
                self._conversation = structs.replace(self._conversation, session=reply.session)
                self.__enter__()
            headers.append(("Mcp-Session-Id", session_id))
        return headers

    async def _relay_whole(self, reply: Reply) -> Answer:
        request, call, message = self.request, self.call, reply.message
        headers, status, body = self._headers(reply), reply.status, reply.body
        if message and (frame := message.frame):
            if not reply.headers:
                headers.append(JSON)
            if request and frame.method is None:
                body = await self._shared.releaser.answer(request, frame, message.edits)
                if status != 200 and body is not frame.raw and frames.parse(body).error_code is None:
                    status = 200
                return Answer(status, body, headers)
            body = await self._release(frame, message) or b""
        elif body and status < 300 and not call:
            await self._shared.journal.message(self._caller, self.upstream, None, "upstream", body, None)
        if request and status == 202 and not body:
            await self._await_resumption(request)
        elif request and call:
            # Only a 4xx says that the server turned the request away before running it.
            outcome = "error" if 400 <= status < 500 else "unknown"
            request.answered = True
            await self._shared.journal.result(call, outcome, reply.body, {"status": status})
        return Answer(status, body, headers)

    async def _relay_stream(self, reply: Reply, stream: Stream) -> None:
        sink, request, conversations = self._sink, self.request, self._shared.conversations
        self._streaming, self._must_deliver = True, False
        await sink.open(reply.status, self._headers(reply), lone=reply.lone)
        self._takes_notices = not request
        while message := await self._wait(stream.next):
            event = message.event
            if event and event.id:
                await conversations.note_event(self._conversation, event.id)
                if request and not request.modern and not self._resumable:
                    self._resumable = True
                    await conversations.keep(request)
            if not message.frame:
                await sink.send(None, event)
            elif released := await self._release(message.frame, message):
                await sink.send(released, event)
            if sink.gone:
                self.reconsider()
        if request and not request.answered and request.method != "subscriptions/listen":
            raise Failure(f'upstream "{self.upstream.name}" ended its stream without an answer', ran=True)

    async def _release(self, frame: Frame, message: Message) -> bytes | None:
        shared, request, conversation = self._shared, self.request, self._conversation
        if frame.method is None:
            if request and ("id" in message.edits or _answers(frame, request)):
                return await shared.releaser.answer(request, frame, message.edits)
            endpoint = request.endpoint if request else self.endpoint
            if resumed := endpoint and await shared.conversations.resumed(
                self._caller, endpoint, conversation, frame.id
            ):
                try:
                    return await shared.releaser.answer(resumed, frame, message.edits)
                except Refusal as refusal:
                    return refusal_answer(refusal, resumed.raw_id).body
        elif frame.method == ACKNOWLEDGED and self.notices:
            message.edits, self._takes_notices = splice.merge(message.edits, notices.granting(self.notices)), True
        call = self.call if request else self._only_call()
        try:
            return await shared.releaser.other(self._caller, self.upstream, conversation, call, message)
        except Refusal as refusal:
            raise Failure(str(refusal), ran=True, withheld=frame.raw) from None

    def _only_call(self) -> Call | None:
        """A question on a session's own stream belongs to the session's call, if it has just one."""
        calls = [other.call for other in self._shared.in_flight.get(self._conversation, ()) if other.call]
        return calls[0] if len(calls) == 1 and self._conversation.session else None

    async def _fail(self, refusal: Refusal) -> Answer | None:
        request, call, ran = self.request, self.call, isinstance(refusal, Failure) and refusal.ran
        if isinstance(refusal, Failure) and request and not ran and refusal is not self._stopped:
            self.upstream.trouble = str(refusal)
        if ran and request and call and await self._shared.releaser.was_cancelled_elsewhere(request):
            await _unless_refused(close_as_cancelled(self._shared.journal, request, b""))
        if request and self._streaming and isinstance(refusal, Failure | ClientLeft):
            broke = isinstance(refusal, Failure) and refusal is not self._stopped and refusal.withheld is None
            if self._resumable and broke and not request.answered:
                await self._await_resumption(request)
                return None
            if request.answered or (call and call.outcome == "cancelled"):
                return None
        if call and call.outcome == "cancelled" and isinstance(refusal, ClientLeft):
            return Answer(202)
        if call and call.outcome == "pending":
            await close_call(self._shared.journal, call, refusal)
        answer = refusal_answer(refusal, request.raw_id if request else b"null", call.id if call else None)
        if not self._streaming:
            return answer
        if request:
            await self._sink.send(answer.body, None)
        return None

    async def _await_resumption(self, request: Request) -> None:
        await self._shared.conversations.keep(request)
        if call := self.call:
            self._shared.tasks.spawn(_give_up_later(self._shared, call))


async def close_call(journal: Journal, call: Call, why: Refusal) -> None:
    """Record the end of a call that its upstream did not answer."""
    outcome = "cancelled" if isinstance(why, ClientLeft) else "error"
    evidence = b""
    if isinstance(why, Failure) and why.ran:
        outcome, evidence = "unknown", why.withheld or b""
    await _unless_refused(journal.result(call, outcome, evidence, {"reason": str(why)}))


async def close_as_cancelled(journal: Journal, request: Request, notice: bytes) -> bool:
    """Return False if the call has ended or cannot be stopped. Raises Refusal."""
    if not (call := request.call) or call.outcome != "pending" or not request.upstream.interruptible:
        return False
    await journal.result(call, "cancelled", notice, {"reason": "the client cancelled it"})
    return True


async def _give_up_later(shared: Shared, call: Call) -> None:
    await asyncio.sleep(_RESUME_SECONDS)
    if call.outcome == "pending" and await shared.conversations.has_ended_elsewhere(call):
        shared.journal.open_calls.pop(call.id, None)
    elif call.outcome == "pending":
        await close_call(shared.journal, call, Failure("its stream ended, and no client resumed it", ran=True))


async def _unless_refused(recording: Awaitable[object]) -> None:
    """The journal keeps a result that it could not write, and here there is nothing to withhold."""
    with suppress(Refusal):
        await recording


def _answers(response: Frame, request: Request) -> bool:
    theirs, ours = response.id, request.wire_id or request.id
    if theirs is None or theirs == ours:
        return True
    # JavaScript rounds an id past 2**53.
    if isinstance(theirs, str) or isinstance(ours, str):
        return False
    return 1 << 53 <= abs(ours) < 1e300 and abs(theirs) < 1e300 and float(theirs) == float(ours)
