"""An MCP server with one tool, `echo`, that does as little as it can: `echo.py` for stdio, `echo.py PORT` for HTTP."""

import os
import sys

import orjson

TOOL = {"name": "echo", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}
MORE = range(int(os.environ.get("TOOLS", "1")) - 1)
TOOLS = [TOOL, *(TOOL | {"name": f"tool_{number}", "description": "Does something useful. " * 15} for number in MORE)]
MODERN = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}


def answer(body: bytes) -> bytes:
    request = orjson.loads(body)
    if "id" not in request:
        return b""
    params = request.get("params") or {}
    match request["method"]:
        case "tools/call":
            result = {"content": [{"type": "text", "text": params["arguments"]["text"]}]}
        case "tools/list":
            result = {"tools": TOOLS, **MODERN}
        case "server/discover":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **MODERN}
        case "initialize":
            info = {"name": "echo", "version": "1"}
            result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info}
        case _:
            result = {}
    return orjson.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}) + b"\n"


def serve_stdio() -> None:
    pieces: list[bytes] = []
    while chunk := os.read(0, 1 << 20):
        pieces.append(chunk)
        if b"\n" in chunk:
            *lines, rest = b"".join(pieces).split(b"\n")
            pieces = [rest]
            sys.stdout.buffer.write(b"".join(map(answer, lines)))
            sys.stdout.buffer.flush()


def serve_http(port: int) -> None:
    from aiohttp import web

    from benchmarks.bare import listen

    async def handle(request: web.BaseRequest) -> web.Response:
        if request.method != "POST":
            return web.Response(status=405)
        body = answer(await request.content.read())
        return web.Response(body=body, status=200 if body else 202, content_type="application/json")

    async def make():
        return handle

    listen(make, port)


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else serve_stdio()
