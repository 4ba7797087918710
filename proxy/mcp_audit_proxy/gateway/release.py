"""Nothing that an upstream says reaches a client except through here, and here it is recorded first."""

from hashlib import sha256
from typing import Any

from mcp_audit_proxy.gateway import handles
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.conversations import Conversation, Conversations, Question, Request
from mcp_audit_proxy.gateway.definitions import Definitions
from mcp_audit_proxy.gateway.journal import Call, Journal
from mcp_audit_proxy.gateway.task_owners import TaskOwners
from mcp_audit_proxy.protocol import methods, splice
from mcp_audit_proxy.protocol.frames import Frame
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Message, Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream

_RECORDED_NOTIFICATIONS = ("notifications/cancelled", "notifications/tasks", "notifications/elicitation")


def is_recorded_notification(method: str) -> bool:
    return method.startswith(_RECORDED_NOTIFICATIONS) or not method.startswith("notifications/")


class Releaser:
    """Each method returns the bytes for the client, or raises Refusal if they must be withheld."""

    def __init__(
        self, journal: Journal, definitions: Definitions, conversations: Conversations, tasks: TaskOwners
    ) -> None:
        self._journal = journal
        self._definitions = definitions
        self._conversations = conversations
        self._tasks = tasks

    async def answer(self, request: Request, response: Frame, edits: Edits, *, late: bool = False) -> bytes:
        """`late` means that no client is waiting any more."""
        call, result = request.call, response.result
        repeated, request.answered, request.upstream.trouble = request.answered, True, None
        if request.wire_id:
            edits = {**edits, "id": request.raw_id}
        if call is None:
            edits = splice.merge(edits, await self._dress(request, response))
        elif type(result.get("requestState")) is str:
            raw_state = splice.member(response.raw, "result", "requestState")
            state = handles.bind_state(call.namespace, request.upstream.name, raw_state, call.id)
            edits = splice.merge(edits, {"result": {"requestState": state}})
            if request.limits and request.modern:
                await self._conversations.note_round(request, call.id)
        if request.upstream.per_namespace and result.get("cacheScope") == "public":
            edits = splice.merge(edits, {"result": {"cacheScope": b'"private"'}})
        if repeated:
            await self._journal.message(request.caller, request.upstream, call, "upstream", response.raw, None)
        elif call:
            outcome = methods.outcome_of(response)
            if outcome == "error" and (call.outcome == "cancelled" or await self.was_cancelled_elsewhere(request)):
                outcome = "cancelled"
            notes: dict[str, Any] = {"edits": edits} if edits else {}
            if edits and call.hides_frames:
                notes = {"released_sha256": sha256(splice.edit(response.raw, edits)).hexdigest()}
            task = self._tasks.begin(call, request.upstream, response) if outcome == "task" else None
            notes = notes | {"late": True} if late else notes
            code = response.error_code if outcome == "error" else None
            await self._journal.result(call, outcome, response.raw, notes, task, code)
            if request.task:
                await self._tasks.see(request.task, request.method, response)
        return splice.edit(response.raw, edits)

    async def was_cancelled_elsewhere(self, request: Request) -> bool:
        """A server may react to a cancellation before this replica has heard of it."""
        return not request.modern and bool(await self._conversations.cancelled_elsewhere([request]))

    async def other(
        self, caller: Caller, upstream: Upstream, conversation: Conversation, call: Call | None, message: Message
    ) -> bytes | None:
        """Release a question, a notification, or an answer to no request that we know of. None: not this caller's."""
        frame, namespace = message.frame, caller.identity.namespace
        assert frame
        if frame.method is None:
            recorded = True
        elif frame.id is not None:
            recorded = frame.method != "ping"
            await self._conversations.note_question(conversation, frame.id, Question(upstream, call, recorded))
        elif frame.method.startswith("notifications/tasks"):
            call = await self._tasks.call_of(namespace, upstream, frame.params.get("taskId"))
            if not call and upstream.shared and conversation.session is None:
                return None
            recorded = not (call and await self._tasks.see(call, frame.method, frame))
        else:
            recorded = is_recorded_notification(frame.method)
        if recorded:
            await self._journal.message(caller, upstream, call, "upstream", frame.raw, frame)
        return splice.edit(frame.raw, message.edits)

    async def _dress(self, request: Request, response: Frame) -> Edits:
        identity, upstream, endpoint = request.caller.identity, request.upstream, request.endpoint
        watched = response.error_code is None and not isinstance(upstream, BuiltinUpstream)
        if request.method in methods.OPENINGS:
            if watched:
                await self._definitions.see_opening(identity.namespace, upstream.name, response)
            return await endpoint.dress_opening(identity, response)
        if (cursor := response.result.get("nextCursor")) is not None:
            await self._conversations.note_cursor(identity.namespace, upstream, cursor)
        if request.method == "tasks/list":
            return await self._tasks.own_only(identity.namespace, upstream, response)
        if (kind := request.method.removesuffix("/list")) in methods.LISTS:
            first_page = request.cursor is None
            if watched and kind == "tools":
                await self._definitions.see_tools(identity.namespace, upstream, response, request.cursor)
            return await endpoint.dress_list(identity, kind, response, first_page=first_page, modern=request.modern)
        return {}
