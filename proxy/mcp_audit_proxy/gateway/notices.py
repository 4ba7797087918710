"""Guests' changes are announced on the client's own stream, whether or not the primary has one."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import orjson

from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import METHOD_NOT_FOUND, Frame, fields
from mcp_audit_proxy.protocol.methods import ACKNOWLEDGED, CHANGE_FILTERS, SUBSCRIPTION_KEY
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Message, Outbound, Reply
from mcp_audit_proxy.upstreams.mailbox import Mailbox


def notices_for(subscription: Frame | None) -> dict[str, bytes]:
    """The frame for each change that a stream asked to hear of. A legacy stream hears of all."""
    if subscription is None:
        return {method: frames.own_frame(method).raw for method in CHANGE_FILTERS}
    wanted = fields(subscription.params.get("notifications"))
    return {
        method: _tagged(method, {}, subscription) for method, key in CHANGE_FILTERS.items() if wanted.get(key) is True
    }


def granting(notices: Mapping[str, bytes]) -> Edits:
    """Add them to what the primary's acknowledgement grants."""
    return {"params": {"notifications": {CHANGE_FILTERS[method]: b"true" for method in notices}}}


async def with_a_stream(ask: Callable[[Any], Awaitable[Reply]], question: Any) -> Reply:
    """Ask the primary for its stream, and stand in for it if it has none."""
    reply = await ask(question)
    refused = reply.message and reply.message.frame and reply.message.frame.error_code == METHOD_NOT_FOUND
    if reply.stream or not (reply.status == 405 or refused):
        return reply
    stream = Mailbox()
    if isinstance(question, Outbound):
        stream.put(Message(frames.parse(_tagged(ACKNOWLEDGED, {"notifications": {}}, question.frame))))
    return Reply(stream=stream)


def _tagged(method: str, params: dict[str, Any], subscription: Frame) -> bytes:
    frame = orjson.dumps({"jsonrpc": "2.0", "method": method, "params": params})
    return splice.edit(frame, {"params": {"_meta": {SUBSCRIPTION_KEY: subscription.raw_id}}})
