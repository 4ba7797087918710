"""Pairs what arrives apart in the legacy era: a cancellation, an answer or a resumed result with its call.

Every key begins with the namespace, so one tenant's id never finds another's call.
"""

from collections import OrderedDict
from typing import Any, Generic, TypeVar

from msgspec import Struct

from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.journal import Call
from mcp_audit_proxy.upstreams.base import Upstream

K = TypeVar("K")
V = TypeVar("V")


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
    first_page: bool
    call: Call | None
    """None if the method is not one that is recorded."""
    answered: bool = False
    task: Call | None = None
    """The call that began the task which this request asks about."""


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


class Conversations:
    def __init__(self) -> None:
        self.resumable: Recent[Any, Request] = Recent(2000)
        """Requests whose answer may yet come, or come again, on another stream."""
        self.questions: Recent[Any, Question] = Recent(2000)
        self.event_ids: Recent[bytes, bool] = Recent(10_000)
        """Where a client may resume. Upstreams' event stores do not all keep sessions apart."""
