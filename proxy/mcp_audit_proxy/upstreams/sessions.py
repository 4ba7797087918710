"""Legacy sessions in front of a server that knows only one client, and who gets what it says unasked."""

import os
from collections.abc import Collection, Sequence

from mcp_audit_proxy.protocol.frames import Frame
from mcp_audit_proxy.upstreams.base import Message
from mcp_audit_proxy.upstreams.link import Ticket
from mcp_audit_proxy.upstreams.mailbox import Mailbox

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
_MAX_BACKLOG = 64


class Session:
    __slots__ = ("backlog", "id", "level", "stream", "subscriptions")

    def __init__(self) -> None:
        self.id = os.urandom(16).hex()
        self.stream: Mailbox | None = None
        self.backlog: list[Frame] = []
        self.level: int | None = None
        self.subscriptions: set[str] = set()

    def listen(self) -> Mailbox:
        """Open the session's stream. An earlier one ends, since its client has evidently lost it."""

        def closed() -> None:
            if self.stream is stream:
                self.stream = None

        self.hang_up()
        self.stream = stream = Mailbox(on_close=closed)
        self.hand_backlog_to(stream)
        return stream

    def hand_backlog_to(self, mailbox: Mailbox) -> None:
        for frame in self.backlog:
            mailbox.put(Message(frame))
        self.backlog.clear()

    def hang_up(self) -> None:
        if self.stream:
            self.stream.end()
            self.stream = None

    def deliver(self, frame: Frame, tickets: Sequence[Ticket], *, keep: bool) -> None:
        """Send a frame by the best way open. With none open, `keep` holds it for the next."""
        calls = [ticket for ticket in tickets if ticket.owner is self and ticket.streams]
        # A question goes with the one call that can have caused it. Anything else prefers the
        # session's stream, because a call that stays plain JSON has no limit on its size.
        if calls and (not self.stream or (frame.id is not None and len(calls) == 1)):
            calls[0].put(Message(frame))
        elif self.stream:
            self.stream.put(Message(frame))
        elif keep and len(self.backlog) < _MAX_BACKLOG:
            self.backlog.append(frame)


def audience(frame: Frame, sessions: Collection[Session], tickets: Sequence[Ticket]) -> Collection[Session]:
    """Which of the sessions that share a server should see its notification."""
    if frame.method == "notifications/resources/updated":
        uri = str(frame.params.get("uri"))
        return [session for session in sessions if any(map(uri.startswith, session.subscriptions))]
    if frame.method == "notifications/message":
        level = LOG_LEVELS.index(name) if (name := frame.params.get("level")) in LOG_LEVELS else len(LOG_LEVELS)
        calling = {ticket.owner for ticket in tickets if isinstance(ticket.owner, Session)}
        return [session for session in calling or sessions if level >= (session.level or 0)]
    return sessions
