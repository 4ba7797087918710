"""An HTTP upstream that a test scripts, and that remembers all it was sent."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web


@dataclass
class Seen:
    request: web.BaseRequest
    body: bytes

    @property
    def frame(self):
        return json.loads(self.body) if self.body else {}

    @property
    def headers(self):
        return self.request.headers

    def result(self, result):
        return {"jsonrpc": "2.0", "id": self.frame["id"], "result": result}

    def reply(self, result, **options):
        return web.json_response(self.result(result), **options)

    async def stream(self, *pieces):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.request)
        for piece in pieces:
            await response.write(piece)
        return response


def event(frame, id=None):
    return (f"id: {id}\n" if id else "").encode() + b"data: " + json.dumps(frame).encode() + b"\n\n"


def text_result(text):
    return {"content": [{"type": "text", "text": text}]}


class HttpServer:
    def __init__(self):
        self.seen = []
        self.handlers = {}
        """By JSON-RPC method, or by HTTP method for what has no body."""
        self.sessions = True
        self.port = 0

    async def start(self, **options):
        self._server = web.Server(self.handle, handler_cancellation=True)
        self._listener = await asyncio.get_running_loop().create_server(self._server, "127.0.0.1", self.port, **options)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        return self

    async def close(self):
        self._listener.close()
        await self._server.shutdown(0.01)

    def on(self, method):
        def register(handler):
            self.handlers[method] = handler

        return register

    def received(self, method="tools/call"):
        return [seen for seen in self.seen if seen.frame.get("method", seen.request.method) == method]

    async def handle(self, request):
        self.seen.append(seen := Seen(request, await request.content.read()))
        method = seen.frame.get("method", request.method)
        if handler := self.handlers.get(method):
            return await handler(seen)
        return self.default(seen)

    def default(self, seen):
        frame = seen.frame
        if seen.request.method != "POST":
            return web.Response(status=405)
        if "id" not in frame or "method" not in frame:
            return web.Response(status=202)
        if frame["method"] == "initialize":
            welcome = {"protocolVersion": frame["params"]["protocolVersion"], "capabilities": {"tools": {}}}
            headers = {"Mcp-Session-Id": f"session-{len(self.seen)}"} if self.sessions else {}
            return seen.reply(welcome | {"serverInfo": {"name": "scripted", "version": "1"}}, headers=headers)
        if frame["method"] == "server/discover":
            return web.Response(status=400)
        if frame["method"] == "tools/list":
            return seen.reply({"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]})
        return seen.reply(text_result("done"))
