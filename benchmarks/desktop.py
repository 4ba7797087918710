"""What a desktop client notices of `wrap` and `connect`: the time to start, and the time added to a call."""

import asyncio
import statistics
import time

import orjson

from benchmarks import subjects
from benchmarks.load import GREETING, checked, echo
from benchmarks.relay import medians
from benchmarks.report import table

PYPI_PROXY = str(subjects.ROOT / ".tools/sdk1/bin/mcp-proxy")
STARTS = 7


class PipeClient:
    async def open(self, command: list[str], environment: dict[str, str]) -> "PipeClient":
        pipe, quiet = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        self._process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=pipe, stdout=pipe, stderr=quiet, limit=1 << 26
        )
        self._next_id = 0
        await self.request("initialize", GREETING)
        self._process.stdin.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
        return self

    async def request(self, method: str, params: dict) -> dict:
        self._next_id += 1
        frame = {"jsonrpc": "2.0", "id": self._next_id, "method": method, "params": params}
        self._process.stdin.write(orjson.dumps(frame) + b"\n")
        return checked(await self._process.stdout.readline(), self._next_id)

    async def close(self) -> None:
        self._process.stdin.close()
        await self._process.wait()


async def desktop(seconds: float) -> None:
    with subjects.ours(subjects.ECHO) as proxy, subjects.http_echo() as [url], subjects.data_folder() as environment:
        environment["MCP_AUDIT_TOKEN"] = proxy.token
        commands = {
            "the stdio server alone": subjects.ECHO,
            "wrap -- COMMAND": [*subjects.OURS, "wrap", "--", *subjects.ECHO],
            "wrap URL": [*subjects.OURS, "wrap", url],
            "connect, to serve -- COMMAND": [*subjects.OURS, "connect", f"http://127.0.0.1:{proxy.port}/mcp"],
            "PyPI mcp-proxy URL": [PYPI_PROXY, "--transport", "streamablehttp", url],
        }
        starts: dict = {name: [] for name in commands}
        for _ in range(STARTS):
            for name, command in commands.items():
                began = time.perf_counter()
                client = await PipeClient().open(command, environment)
                starts[name].append(time.perf_counter() - began)
                await client.close()
        clients = {name: await PipeClient().open(command, environment) for name, command in commands.items()}
        small = await medians({name: ([one], echo(200)) for name, one in clients.items()}, seconds / 2)
        large = await medians({name: ([one], echo(50_000)) for name, one in clients.items()}, seconds / 4)
        for client in clients.values():
            await client.close()
    table(
        "On stdio, one client",
        ["", "until initialize is answered, s", "p50 ms, 200 characters", "p50 ms, 50 kB"],
        [[name, statistics.median(starts[name]), small[name][1], large[name][1]] for name in commands],
    )
