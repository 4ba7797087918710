"""Pairs what arrives apart in the legacy era: a cancellation, an answer or a resumed result with its call.

Every key begins with the namespace, so one tenant's id never finds another's call.
"""

import os
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any, Generic, TypeVar

import orjson
from msgspec import Struct

from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.journal import Call
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol.frames import INVALID_PARAMS, Refusal
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.settings import Limit
from mcp_audit_proxy.upstreams.base import Upstream

K = TypeVar("K")
V = TypeVar("V")

_MAX_CURSORS = 20_000


class Conversation(Struct, frozen=True, cache_hash=True):
    namespace_id: str
    host: str
    session: str | None


class Request(Struct, eq=False):
    """What is needed to release the answer to a request, without the request's bulk."""

    caller: Caller
    endpoint: Endpoint
    upstream: Upstream
    conversation: Conversation
    method: str
    id: Any
    raw_id: bytes
    modern: bool
    cursor: object
    call: Call | None = None
    """None if the method is not one that is recorded."""
    answered: bool = False
    wire_id: Any = None
    """The id that the upstream knows it by, if another request in its session had the client's."""
    task: Call | None = None
    """The call that began the task which this request asks about."""
    limits: Sequence[Limit] = ()
    cancelled_elsewhere: bool = False


class Question(Struct):
    """A request that an upstream has put to a client."""

    upstream: Upstream
    call: Call | None
    recorded: bool


class Recent(Generic[K, V]):
    """The newest entries of each namespace. One tenant's traffic pushes out only its own."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: dict[str, OrderedDict[tuple[Conversation, K], V]] = {}

    def put(self, conversation: Conversation, key: K, value: V) -> None:
        entries = self._entries.setdefault(conversation.namespace_id, OrderedDict())
        entries[conversation, key] = value
        if len(entries) > self._limit:
            entries.popitem(last=False)

    def get(self, conversation: Conversation, key: K) -> V | None:
        entries = self._entries.get(conversation.namespace_id)
        return entries.get((conversation, key)) if entries else None

    def pop(self, conversation: Conversation, key: K) -> V | None:
        entries = self._entries.get(conversation.namespace_id)
        return entries.pop((conversation, key), None) if entries else None


def invalid_cursor() -> Refusal:
    return Refusal(INVALID_PARAMS, "Invalid cursor", 200)


class Conversations:
    """As one process knows them. What is async here may raise Refusal where there are replicas."""

    def __init__(self) -> None:
        self.resumable: Recent[Any, Request] = Recent(2000)
        """Requests whose answer may yet come, or come again, on another stream, by the upstream's id for them."""
        self._questions: Recent[Any, Question] = Recent(2000)
        self._event_ids: Recent[bytes, bool] = Recent(10_000)
        self._rounds: Recent[str, str] = Recent(1000)
        self._cursors: OrderedDict[int, set[str]] = OrderedDict()

    async def note_cursor(self, namespace: Namespace, upstream: Upstream, cursor: object) -> None:
        if upstream.shared:
            self._cursors.setdefault(key := hash((upstream.name, str(cursor))), set()).add(namespace.id)
            self._cursors.move_to_end(key)
            if len(self._cursors) > _MAX_CURSORS:
                self._cursors.popitem(last=False)

    async def check_cursor(self, namespace: Namespace, upstream: Upstream, cursor: object) -> None:
        """Refuse a cursor that was given only to other namespaces, since it may lead into their list."""
        if namespace.id not in self._cursors.get(hash((upstream.name, str(cursor))), (namespace.id,)):
            raise invalid_cursor()

    async def claim_id(self, request: Request) -> Edits:
        """Make a request's id unique in its session. With two alike, a server gives one the other's result."""
        if not await self._is_taken(request):
            return {}
        request.wire_id = f"mcp-audit-proxy-{os.urandom(8).hex()}"
        await self.keep(request)
        return {"id": orjson.dumps(request.wire_id)}

    async def _is_taken(self, request: Request) -> bool:
        """If it is not, it is now."""
        if self.resumable.get(request.conversation, request.id):
            return True
        self.resumable.put(request.conversation, request.id, request)
        return False

    async def keep(self, request: Request) -> None:
        self.resumable.put(request.conversation, request.wire_id or request.id, request)

    def answered(self, request: Request, *, resumable: bool) -> None:
        """Its id is free again, unless the answer came on a stream that can be replayed."""
        if not resumable:
            self.resumable.pop(request.conversation, request.wire_id or request.id)

    async def resumed(self, caller: Caller, endpoint: Endpoint, conversation: Conversation, id: Any) -> Request | None:
        """The request behind an answer that comes on another stream than its own."""
        return self.resumable.get(conversation, id)

    async def has_ended_elsewhere(self, call: Call) -> bool:
        return False

    async def note_event(self, conversation: Conversation, event_id: bytes) -> None:
        self._event_ids.put(conversation, event_id, True)

    async def knows_event(self, conversation: Conversation, event_id: bytes) -> bool:
        """May a client resume here? Upstreams' event stores do not all keep sessions apart."""
        return bool(self._event_ids.get(conversation, event_id))

    async def note_question(self, conversation: Conversation, id: Any, question: Question) -> None:
        self._questions.put(conversation, id, question)

    async def take_question(self, conversation: Conversation, id: Any, upstream: Upstream) -> Question | None:
        return self._questions.pop(conversation, id)

    async def note_round(self, request: Request, call_id: str) -> None:
        """A call has asked for input, and its next round is paid for under the same limits."""
        self._rounds.put(request.conversation, call_id, repr(request.limits))

    async def take_round(self, conversation: Conversation, call_id: str) -> str | None:
        return self._rounds.pop(conversation, call_id)

    async def pass_on_cancellation(self, conversation: Conversation, id: Any) -> None:
        """A request that is not in flight here may be so on another replica."""

    async def cancelled_elsewhere(self, requests: Collection[Request]) -> list[Request]:
        return []
