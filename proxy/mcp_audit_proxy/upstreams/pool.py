"""An upstream's children are capped and expire when idle. One with a call in flight is never taken."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol

from mcp_audit_proxy.protocol.frames import UNAVAILABLE, Refusal
from mcp_audit_proxy.tasks import Tasks
from mcp_audit_proxy.upstreams.base import Message
from mcp_audit_proxy.upstreams.link import Ticket

QUIET_SECONDS = 10
"""After this long a call's answer is begun, so that keep-alives can hold the client's connection open."""


class Member(Protocol):
    namespace: str
    private: bool
    used_at: float

    @property
    def busy(self) -> bool: ...

    @property
    def watched(self) -> bool: ...

    def tickets(self) -> Sequence[Ticket]: ...

    def stop(self, reason: str) -> None: ...


class Pool:
    def __init__(self, max_children: int, idle_seconds: float) -> None:
        self._max_children = max_children
        self._idle_seconds = idle_seconds
        self._members: set[Member] = set()
        self.tasks = Tasks()
        self._chores = Tasks()
        self._tended = False

    @property
    def size(self) -> int:
        return len(self._members)

    def admit(self, newcomer: Member) -> None:
        """Make room for one more child. Raises Refusal if all are busy."""
        held = Counter(member.namespace for member in self._members)
        # The last quarter is kept from any one namespace, so that its stuck calls cannot shut out the others.
        greedy = held[newcomer.namespace] >= max(1, self._max_children * 3 // 4)
        if greedy or len(self._members) >= self._max_children:
            idle = [m for m in self._members if not m.busy and (not greedy or m.namespace == newcomer.namespace)]
            if not idle:
                raise Refusal(UNAVAILABLE, "all the children that this caller can have are busy (max_children)", 503)
            # The namespace with the most children pays, so that one tenant's churn spares the others.
            victim = min(idle, key=lambda m: (-held[m.namespace], m.watched, not m.private, m.used_at))
            victim.stop("was stopped to make room for another")
        self._members.add(newcomer)
        if not self._tended:
            self._tended = True
            self._chores.every(min(2.0, self._idle_seconds / 2), self._tend)

    def release(self, member: Member) -> None:
        self._members.discard(member)

    def dismiss(self, namespaces: Collection[str]) -> None:
        for member in [one for one in self._members if one.namespace in namespaces and not one.busy]:
            member.stop("was stopped because its namespace was erased")

    async def close(self) -> None:
        await self._chores.cancel()
        for member in list(self._members):
            member.stop("was stopped with the proxy")
        await self.tasks.finish()

    async def _tend(self) -> None:
        now = time.monotonic()
        for member in list(self._members):
            for ticket in member.tickets():
                if now - ticket.sent_at > QUIET_SECONDS:
                    ticket.sent_at = float("inf")
                    ticket.put(Message(None))
            if member.busy or member.watched:
                member.used_at = now
            elif now - member.used_at > self._idle_seconds:
                member.stop("was idle")
