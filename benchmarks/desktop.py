"""What a desktop client notices of `wrap` and `connect`: the time to start, and the time added to a call."""

import statistics
import time

from benchmarks import subjects
from benchmarks.lines import PipeClient
from benchmarks.load import echo
from benchmarks.relay import medians
from benchmarks.report import table

BINARY = subjects.ROOT / "dist/mcp-audit-proxy"
STARTS = 7


async def desktop(seconds: float) -> None:
    with subjects.ours(subjects.ECHO) as proxy, subjects.http_echo() as [url], subjects.data_folder() as environment:
        environment["MCP_AUDIT_TOKEN"] = proxy.token
        commands = {
            "the stdio server alone": subjects.ECHO,
            "wrap -- COMMAND": [*subjects.OURS, "wrap", "--", *subjects.ECHO],
            "wrap URL": [*subjects.OURS, "wrap", url],
            "connect, to serve -- COMMAND": [*subjects.OURS, "connect", f"http://127.0.0.1:{proxy.port}/mcp"],
            "PyPI mcp-proxy URL": [subjects.PYPI_PROXY, "--transport", "streamablehttp", url],
        }
        if BINARY.exists():
            commands["wrap -- COMMAND, from `make binary`"] = [str(BINARY), "wrap", "--", *subjects.ECHO]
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
