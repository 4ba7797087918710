"""A client on a process's stdin and stdout."""

import asyncio
import itertools
import json

from tests.support.client import MODERN_META


class Pipe:
    def __init__(self, process, *, modern=False):
        self.process = process
        self.modern = modern
        self.ids = itertools.count(1)
        self.heard = []
        """What came that was not the awaited answer."""

    def write(self, **frame):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **frame}).encode() + b"\n")

    async def read(self):
        return json.loads(await asyncio.wait_for(self.process.stdout.readline(), 30))

    def send(self, method, params=None, id=None):
        id, params = next(self.ids) if id is None else id, dict(params or {})
        if self.modern:
            params["_meta"] = MODERN_META | params.get("_meta", {})
        self.write(id=id, method=method, params=params)
        return id

    async def request(self, method, params=None, id=None):
        id = self.send(method, params, id)
        while "method" in (frame := await self.read()) or frame["id"] != id:
            self.heard.append(frame)
        return frame

    async def initialize(self, capabilities=None):
        info = {"name": "desktop", "version": "1"}
        params = {"protocolVersion": "2025-11-25", "capabilities": capabilities or {}, "clientInfo": info}
        welcome = await self.request("initialize", params, id=0)
        self.write(method="notifications/initialized")
        return welcome

    async def text(self, tool, **arguments):
        return (await self.request("tools/call", {"name": tool, "arguments": arguments}))["result"]["content"][0][
            "text"
        ]

    async def end(self):
        self.process.stdin.close()
        out, _ = await self.process.communicate()
        self.heard += map(json.loads, out.splitlines())
        return self.process.returncode
