"""Many clients' requests on one channel. Each gets its own answer and progress, whatever ids it chose."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any

import structlog

from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import Frame, Refusal, fields
from mcp_audit_proxy.protocol.lines import Overlong
from mcp_audit_proxy.protocol.methods import SUBSCRIPTION_KEY
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Failure, Message, unreadable
from mcp_audit_proxy.upstreams.channel import Channel
from mcp_audit_proxy.upstreams.mailbox import Mailbox

log = structlog.get_logger()

_MAX_ABANDONED = 1000
_REAL_FRAME_SECONDS = 1
_EXACT_IN_JAVASCRIPT = 1 << 53


class Ticket(Mailbox):
    """One request in flight, and what has come back for it."""

    link: "Link"
    request: Frame
    key: Any
    """The id that the server knows the request by."""
    owner: object
    sent_at: float
    token: Any = None
    streams: bool = True
    """Whether anything but the answer can still reach the client this way."""
    on_late_answer: Callable[[Message], None] | None = None

    def close(self) -> None:
        """The reader has gone. If the answer was not read, tell the server and keep a way to record it."""
        if not self.ended:
            self.link.cancel(self, frames.own_frame("notifications/cancelled", {"requestId": 0}))
        elif self.messages and self.on_late_answer and (last := self.messages.pop()).frame and not last.frame.method:
            self.on_late_answer(last)


class Link:
    """`private` means that there is one client, whose ids can then go as they are unless they clash."""

    def __init__(
        self,
        name: str,
        max_frame_bytes: int,
        on_message: Callable[["Link", Frame], None],
        on_closed: Callable[["Link"], None],
        *,
        private: bool,
    ) -> None:
        self._name = name
        self._limit = max_frame_bytes
        self._on_message = on_message
        self._on_closed = on_closed
        self._private = private
        self._numbers = itertools.count(1)
        self._by_token: dict[Any, Ticket] = {}
        self._abandoned: dict[Any, Callable[[Message], None] | None] = {}
        self._blamed = False
        self.tickets: dict[Any, Ticket] = {}
        self.channel: Channel | None = None
        self.closed: str | None = None

    def request(self, frame: Frame, edits: Edits, owner: object = None) -> Ticket:
        if self.closed:
            raise Failure(f'upstream "{self._name}" {self.closed}', ran=False)
        key: Any = frame.id
        if not self._private or not _survives(key) or key in self.tickets or key in self._abandoned:
            key, text = self._fresh_key()
            edits = {**edits, "id": text}
        self.tickets[key] = ticket = Ticket(self, frame, key, owner, time.monotonic())
        if frame.meta and _is_key(token := frame.meta.get("progressToken")):
            if not self._private or not _survives(token) or token in self._by_token:
                token, text = self._fresh_key()
                edits = splice.merge(edits, {"params": {"_meta": {"progressToken": text}}})
            ticket.token = token
            self._by_token[token] = ticket
        self.write(splice.edit(frame.raw, edits))
        return ticket

    def write(self, frame: bytes) -> None:
        if self.channel and not self.closed:
            self.channel.write(frame)

    def cancel(self, ticket: Ticket, notice: Frame) -> None:
        if self.tickets.get(ticket.key) is not ticket:
            return
        self._finish(ticket)
        self._abandoned[ticket.key] = ticket.on_late_answer
        if len(self._abandoned) > _MAX_ABANDONED:
            del self._abandoned[next(iter(self._abandoned))]
        if ticket.request.method != "initialize":
            own = self._private and ticket.key == ticket.request.id
            raw_key = ticket.request.raw_id if own else _key_text(ticket.key)
            self.write(splice.edit(notice.raw, {"params": {"requestId": raw_key}}))

    def line_received(self, line: bytes | Overlong) -> None:
        if isinstance(line, Overlong):
            self._overlong(line)
            return
        try:
            frame = frames.parse(line)
        except Refusal as refusal:
            self._not_a_frame(line, refusal)
            return
        if frame.method is None:
            self._answer(frame)
        elif frame.id is not None or not self._notify(frame):
            self._on_message(self, frame)

    def undelivered(self, frame: bytes, failure: Failure) -> None:
        if (sent := frames.parse(frame)).method and (ticket := self.tickets.get(sent.id)):
            self._finish(ticket, failure)

    def channel_closed(self, reason: str) -> None:
        if not self.closed:
            self.closed = reason
            for ticket in list(self.tickets.values()):
                self._finish(ticket, Failure(f'upstream "{self._name}" {reason}', ran=True))
            self._on_closed(self)

    def _fresh_key(self) -> tuple[Any, bytes]:
        number = next(self._numbers)
        key = f"mcp-audit-proxy-{number}" if self._private else number
        return key, _key_text(key)

    def _finish(self, ticket: Ticket, failure: Failure | None = None) -> None:
        del self.tickets[ticket.key]
        self._by_token.pop(ticket.token, None)
        ticket.end(failure)

    def _answer(self, frame: Frame) -> None:
        if ticket := self.tickets.get(frame.id):
            request = ticket.request
            edits: Edits = {} if self._private and ticket.key == request.id else {"id": request.raw_id}
            if request.method == "subscriptions/listen" and SUBSCRIPTION_KEY in fields(frame.result.get("_meta")):
                edits["result"] = {"_meta": {SUBSCRIPTION_KEY: request.raw_id}}
            ticket.put(Message(frame, edits))
            self._finish(ticket)
        elif frame.id is None and len(self.tickets) == 1 and frame.error_code is not None:
            # The server could not read the id of the only request that it has.
            [ticket] = self.tickets.values()
            ticket.put(Message(frame, {"id": ticket.request.raw_id}))
            self._finish(ticket)
        elif frame.id not in self._abandoned:
            log.warning("an answer to no request was dropped", upstream=self._name)
        elif on_late_answer := self._abandoned.pop(frame.id):
            on_late_answer(Message(frame))

    def _notify(self, frame: Frame) -> bool:
        """Deliver a notification that names its request. Return False if it names none."""
        if frame.method == "notifications/progress":
            if _is_key(token := frame.params.get("progressToken")) and (ticket := self._by_token.get(token)):
                raw_token = splice.member(ticket.request.raw, "params", "_meta", "progressToken")
                ticket.put(Message(frame, {"params": {"progressToken": raw_token}}))
                return True
            return not self._private
        if _is_key(key := frame.meta.get(SUBSCRIPTION_KEY)):
            if ticket := self.tickets.get(key):
                edits: Edits = {"_meta": {SUBSCRIPTION_KEY: ticket.request.raw_id}}
                ticket.put(Message(frame, {"params": edits}))
            return True
        if frame.method == "notifications/cancelled" and _is_key(key := frame.params.get("requestId")):
            ticket = self.tickets.get(key)
            if ticket and ticket.request.method == "subscriptions/listen":
                ticket.put(Message(frame, {"params": {"requestId": ticket.request.raw_id}}))
                self._finish(ticket)
                return True
        return False

    def _not_a_frame(self, line: bytes, why: Refusal) -> None:
        if b'"jsonrpc"' not in line and not (b'"id"' in line and (b'"result"' in line or b'"error"' in line)):
            log.info("stdout", upstream=self._name, line=line[:1000].decode(errors="replace"))
            return
        log.warning("an unreadable frame was withheld", upstream=self._name, reason=str(why))
        failure, (stray, brace, rest) = unreadable(self._name, why, line), line.partition(b"{")
        if not stray.strip(b"\xef\xbb\xbf \t["):
            self._blame(brace + rest, failure, last_chance=b'"jsonrpc"' in line)
        elif (raw_id := frames.outer_id(brace + rest)) and (ticket := self.tickets.get(frames.load(raw_id))):
            # Text ran into a frame. If the server was only logging it, the real one is about to follow.
            asyncio.get_running_loop().call_later(_REAL_FRAME_SECONDS, self._blame_later, ticket, brace + rest, failure)

    def _blame_later(self, ticket: Ticket, text: bytes, failure: Failure) -> None:
        if self.tickets.get(ticket.key) is ticket:
            self._blame(text, failure, last_chance=False)

    def _overlong(self, line: Overlong) -> None:
        why = frames.too_large(self._limit)
        if not self._blamed:
            self._blamed = self._blame(line.ends, unreadable(self._name, why), last_chance=line.complete)
        if line.complete:
            self._blamed = False
            log.warning("an unreadable frame was withheld", upstream=self._name, reason=str(why))

    def _blame(self, text: bytes, failure: Failure, *, last_chance: bool) -> bool:
        """Fail the request that an unreadable line answers or, if that cannot be told, all that it might."""
        head = text[:256]
        if b'"method"' in head and b'"result"' not in head and b'"error"' not in head:
            return True
        if raw_id := frames.outer_id(text):
            losers = [ticket] if (ticket := self.tickets.get(frames.load(raw_id))) else []
        elif last_chance:
            losers = [ticket for ticket in self.tickets.values() if ticket.request.method != "subscriptions/listen"]
        else:
            return False
        for ticket in losers:
            self._finish(ticket, failure)
            if not raw_id:
                self._abandoned[ticket.key] = ticket.on_late_answer
        return True


def _is_key(value: object) -> bool:
    return type(value) in (int, str, float)


def _survives(key: object) -> bool:
    """Will any server send this id back as the same value?"""
    return type(key) is str or (type(key) is int and abs(key) < _EXACT_IN_JAVASCRIPT)


def _key_text(key: int | str) -> bytes:
    return b"%d" % key if isinstance(key, int) else b'"%b"' % key.encode()
