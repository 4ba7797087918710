"""An MCP client that shows every byte, for what the official ones hide."""

import itertools
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from multidict import CIMultiDictProxy

MODERN = "2026-07-28"
MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": {"name": "test-client", "version": "1"},
}


@dataclass
class Answer:
    status: int
    headers: CIMultiDictProxy
    body: bytes

    @property
    def frames(self):
        if "event-stream" not in self.headers.get("Content-Type", ""):
            return [json.loads(self.body)]
        data = (line[5:].strip() for line in self.body.splitlines() if line.startswith(b"data:"))
        return [json.loads(text) for text in data if text]

    @property
    def result(self):
        assert "result" in self.frames[-1], self.body
        return self.frames[-1]["result"]

    @property
    def error(self):
        return self.frames[-1]["error"]

    @property
    def text(self):
        return self.result["content"][0]["text"]

    @property
    def call_id(self):
        return self.headers["X-Audit-Call-Id"]


async def next_frame(response):
    async for line in response.content:
        if line.startswith(b"data:") and line[5:].strip():
            return json.loads(line[5:])
    return None


class Client:
    def __init__(self, url, token, *, modern=False, version="2025-11-25"):
        self.url = url
        self.token = token
        self.modern = modern
        self.version = MODERN if modern else version
        self.ids = itertools.count(1)
        self.headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        if token:
            self.headers["Authorization"] = f"Bearer {token}"
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def close(self):
        await self.http.close()

    async def initialize(self, capabilities):
        info = {"name": "test-client", "version": "1"}
        params = {"protocolVersion": self.version, "capabilities": capabilities, "clientInfo": info}
        self.welcome = await self.request("initialize", params)
        assert "capabilities" in self.welcome.result
        if session := self.welcome.headers.get("Mcp-Session-Id"):
            self.headers["Mcp-Session-Id"] = session
        self.headers["MCP-Protocol-Version"] = self.version
        assert (await self.notify("notifications/initialized")).status == 202

    def frame(self, method, params=None, id=None):
        params = dict(params or {})
        if self.modern:
            params["_meta"] = MODERN_META | params.get("_meta", {})
        return {"jsonrpc": "2.0", "id": next(self.ids) if id is None else id, "method": method, "params": params}

    def call_frame(self, tool, id=None, meta=None, **arguments):
        return self.frame("tools/call", {"name": tool, "arguments": arguments} | ({"_meta": meta} if meta else {}), id)

    @asynccontextmanager
    async def stream(self, body=None, headers=None, method="POST"):
        own = {}
        if isinstance(body, dict):
            if self.modern and "method" in body:
                own = {"MCP-Protocol-Version": MODERN, "Mcp-Method": body["method"]}
                params = body.get("params", {})
                if name := params.get("name") or params.get("uri") or params.get("taskId"):
                    own["Mcp-Name"] = name
            body = json.dumps(body).encode()
        headers = {name: value for name, value in (self.headers | own | (headers or {})).items() if value is not None}
        async with self.http.request(method, self.url, data=body, headers=headers, allow_redirects=False) as response:
            yield response

    def listen(self, headers=None):
        return self.stream(None, headers, "GET")

    async def send(self, body=None, headers=None, method="POST"):
        async with self.stream(body, headers, method) as response:
            return Answer(response.status, response.headers, await response.read())

    async def request(self, method, params=None, id=None, headers=None):
        return await self.send(self.frame(method, params, id), headers)

    async def notify(self, method, params=None):
        return await self.send({"jsonrpc": "2.0", "method": method} | ({"params": params} if params else {}))

    async def call(self, tool, id=None, meta=None, **arguments):
        return await self.send(self.call_frame(tool, id, meta, **arguments))

    async def data(self, tool, **arguments):
        return (await self.call(tool, **arguments)).result["structuredContent"]["data"]

    async def tools(self):
        return [tool["name"] for tool in (await self.request("tools/list")).result["tools"]]
