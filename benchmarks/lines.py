"""Clients whose calls share one two-way line: a process's pipes, or HTTP+SSE."""

import asyncio
import itertools

import aiohttp
import orjson

from benchmarks.load import GREETING


class LineClient:
    async def _begin(self, answers) -> "LineClient":
        self._ids, self._waiting = itertools.count(1), {}
        self._reading = asyncio.create_task(self._read(answers))
        await self.request("initialize", GREETING)
        await self._send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return self

    async def _read(self, answers) -> None:
        async for line in answers:
            if (response := orjson.loads(line)).get("id"):
                self._waiting.pop(response["id"]).set_result(response)

    async def request(self, method: str, params: dict) -> dict:
        self._waiting[number := next(self._ids)] = answer = asyncio.get_running_loop().create_future()
        await self._send({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        return (await answer)["result"]


class PipeClient(LineClient):
    async def open(self, command: list[str], environment: dict[str, str]) -> "PipeClient":
        pipe, quiet = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        self._process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=pipe, stdout=pipe, stderr=quiet, limit=1 << 26
        )
        return await self._begin(self._process.stdout)

    async def _send(self, frame: dict) -> None:
        self._process.stdin.write(orjson.dumps(frame) + b"\n")

    async def close(self) -> None:
        self._process.stdin.close()
        await self._process.wait()


class SseClient(LineClient):
    async def open(self, port: int, token: str) -> "SseClient":
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._http = aiohttp.ClientSession(headers=headers, read_bufsize=1 << 23)
        self._stream = await self._http.get(url := f"http://127.0.0.1:{port}/sse")
        data = (line[6:] async for line in self._stream.content if line.startswith(b"data: "))
        self._url = url + (await anext(data)).decode().strip()
        return await self._begin(data)

    async def _send(self, frame: dict) -> None:
        (await self._http.post(self._url, data=orjson.dumps(frame), raise_for_status=True)).release()

    async def close(self) -> None:
        self._reading.cancel()
        await self._http.close()
