"""Closed-loop clients that check every answer. They speak raw HTTP, to leave the cores to what is measured."""

import asyncio
import random
import string
import time
from dataclasses import dataclass
from pydoc_data.topics import topics

import orjson

GREETING = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": {"name": "benchmark", "version": "1"},
}


@dataclass
class Figures:
    calls: int
    per_second: float
    p50_ms: float
    p99_ms: float


class Unanswered(AssertionError):
    """An error came in place of the result."""


def checked(answer: bytes, request_id: int) -> dict:
    response = orjson.loads(answer)
    if response.get("id") != request_id or "result" not in response:
        raise (Unanswered if response.get("id") == request_id else AssertionError)(f"wrong answer: {answer[:300]!r}")
    return response["result"]


class Client:
    def __init__(self, port: int, token: str = "", *, modern: bool = False, traced: bool = False) -> None:
        self._traced = traced
        self._port = port
        self._modern = modern
        self._next_id = 0
        self._head = (
            f"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {token}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
        ).encode()

    async def _connect(self) -> None:
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 22)

    async def reconnect(self) -> None:
        """Within the same session. The peers close a connection that is idle while the others have their turn."""
        self.close()
        await self._connect()

    async def open(self) -> "Client":
        await self._connect()
        if self._modern:
            self._head += b"MCP-Protocol-Version: 2026-07-28\r\n"
        else:
            await self.request("initialize", GREETING)
            self._head += b"MCP-Protocol-Version: 2025-11-25\r\n"
            for line in self._answer_head.split(b"\r\n"):
                if line.lower().startswith(b"mcp-session-id:"):
                    self._head += line + b"\r\n"
            await self._post({"jsonrpc": "2.0", "method": "notifications/initialized"}, b"")
        await self.request("tools/list", {})
        return self

    def close(self) -> None:
        self._writer.close()

    def stop_reading(self) -> None:
        self._writer.transport.pause_reading()

    async def listen(self) -> "Client":
        """Turn the connection into its session's stream."""
        self._writer.write(self._head.replace(b"POST", b"GET", 1) + b"\r\n")
        if not (await self._reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise AssertionError("the stream was refused")
        return self

    async def request(self, method: str, params: dict) -> dict:
        self._next_id += 1
        extra = (
            b"traceparent: 00-%032x-%016x-01\r\n" % (random.getrandbits(128), self._next_id) if self._traced else b""
        )
        if self._modern:
            params["_meta"] = MODERN_META
            extra += f"Mcp-Method: {method}\r\n".encode()
            extra += f"Mcp-Name: {params['name']}\r\n".encode() if "name" in params else b""
        body = await self._post({"jsonrpc": "2.0", "id": self._next_id, "method": method, "params": params}, extra)
        return checked(body if body.startswith(b"{") else body.rpartition(b"data: ")[2], self._next_id)

    async def _post(self, frame: dict, extra: bytes) -> bytes:
        body, reader = orjson.dumps(frame), self._reader
        self._writer.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (self._head, extra, len(body), body))
        self._answer_head = await reader.readuntil(b"\r\n\r\n")
        _, found, rest = self._answer_head.lower().partition(b"content-length: ")
        if found:
            return await reader.readexactly(int(rest.partition(b"\r")[0]))
        chunks = []
        while size := int(await reader.readuntil(b"\r\n"), 16):
            chunks.append((await reader.readexactly(size + 2))[:-2])
        await reader.readexactly(2)
        return b"".join(chunks)


def prose(size: int) -> str:
    """From Python's own manual."""
    return " ".join(" ".join(topics.values()).split())[:size]


def echo(size: int, tool: str = "echo", filler: str = ""):
    """One checked call of the echo tool, with a text of its own."""
    filler = filler or "".join(random.Random(size).choices(string.ascii_letters + " ", k=size))

    async def call(client, number: int) -> None:
        text = f"{number:012}{filler[12:]}"
        result = await client.request("tools/call", {"name": tool, "arguments": {"text": text}})
        if result["content"][0]["text"] != text:
            raise AssertionError("another call's answer")

    return call


async def drive(clients: list, call, seconds: float, max_calls: int = 10_000_000) -> Figures:
    """Each client makes one call after another, until the time or the count is used up."""
    durations: list[float] = []
    clock = time.perf_counter
    started = clock()

    async def work(client, lane: int) -> None:
        number = lane
        while (before := clock()) < started + seconds and len(durations) < max_calls:
            await call(client, number := number + len(clients))
            durations.append(clock() - before)

    await asyncio.gather(*(work(client, lane) for lane, client in enumerate(clients)))
    elapsed, count = clock() - started, len(durations)
    durations.sort()
    return Figures(count, count / elapsed, durations[count // 2] * 1000, durations[int(count * 0.99)] * 1000)
