"""Takes the frames of a line to a proxy that runs elsewhere, and is the one to record them."""

import asyncio

from multidict import CIMultiDict

from mcp_audit_proxy.gateway.client import Answer, Sink, refusal_answer
from mcp_audit_proxy.protocol import frames
from mcp_audit_proxy.protocol.frames import Refusal
from mcp_audit_proxy.upstreams.http import read_reply
from mcp_audit_proxy.upstreams.remote import Remote


class RemotePeer:
    def __init__(self, remote: Remote, max_frame_bytes: int) -> None:
        self._remote = remote
        self._limit = max_frame_bytes

    async def exchange(self, method: str, headers: CIMultiDict[str], body: bytes, sink: Sink) -> Answer | None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as scope:
                sink.on_gone = lambda: None if scope.expired() else scope.reschedule(loop.time())
                return await self._relay(method, headers, body, sink)
        except TimeoutError:
            return None
        except Refusal as refusal:
            return refusal_answer(refusal, frames.outer_id(body) or b"null")
        finally:
            sink.on_gone = None

    async def refuse(self, refusal: Refusal, size: int) -> Answer:
        return refusal_answer(refusal, refusal.raw_id)

    async def _relay(self, method: str, headers: CIMultiDict[str], body: bytes, sink: Sink) -> Answer | None:
        response = await self._remote.request(method, "", headers, body if method == "POST" else None)
        reply = await read_reply(self._remote, response, self._limit, posted=method == "POST")
        returned = list(response.head.headers.items())
        if not reply.stream:
            return Answer(
                reply.status, reply.message.frame.raw if reply.message and reply.message.frame else reply.body, returned
            )
        try:
            await sink.open(reply.status, returned, lone=False)
            while message := await reply.stream.next():
                await sink.send(message.frame.raw if message.frame else None, message.event)
        finally:
            reply.stream.close()
        return None
