"""Calls per second and latency beside the peers. The subjects take turns, and each figure is a median."""

import asyncio
import statistics
from contextlib import ExitStack
from itertools import chain

from benchmarks import subjects
from benchmarks.load import Client, drive, echo
from benchmarks.report import bars, table

OURS, NPM, BARE = "mcp-audit-proxy", "npm mcp-proxy", "bare aiohttp relay"
PYPI, FASTMCP = "PyPI mcp-proxy", "FastMCP"
SMALL = "Calls/s: 200 characters, 32 clients"
ROUNDS = 5


async def medians(lanes: dict, seconds: float) -> dict:
    """For each name's clients and call, return the median calls per second and the median p50."""
    rounds: dict = {name: [] for name in lanes}
    for _ in range(ROUNDS):
        for name, (clients, call) in lanes.items():
            await asyncio.gather(*(client.reconnect() for client in clients if isinstance(client, Client)))
            await drive(clients, call, seconds / 3)
            rounds[name].append(await drive(clients, call, seconds))
    return {
        name: (statistics.median(f.per_second for f in figures), statistics.median(f.p50_ms for f in figures))
        for name, figures in rounds.items()
    }


async def compare(running: dict, clients: int, size: int, seconds: float, **habits: bool) -> dict:
    opened = {
        name: [await Client(subject.port, subject.token, **habits).open() for _ in range(clients)]
        for name, subject in running.items()
    }
    got = await medians({name: (some, echo(size)) for name, some in opened.items()}, seconds)
    for client in chain.from_iterable(opened.values()):
        client.close()
    return got


async def against(title: str, starters: dict, target: list[str], peer: str, seconds: float) -> dict:
    with ExitStack() as stack:
        running = {name: stack.enter_context(start(target)) for name, start in starters.items()}

        async def column(figure: int, clients: int, size: int, length: float, **habits: bool) -> dict:
            # Those that are far behind are measured in the plainer shapes only.
            able = {
                name: one for name, one in running.items() if (size < 1e6 and not habits) or name in (OURS, NPM, BARE)
            }
            got = await compare(able, clients, size, length, **habits)
            return {name: figures[figure] for name, figures in got.items()}

        rows = {SMALL: await column(0, 32, 200, seconds)}
        resident = {name: one.resident_mb() for name, one in running.items()}
        rows |= {
            "The same, modern era": await column(0, 32, 200, seconds / 2, modern=True),
            "The same, with headers that differ on each call": await column(0, 32, 200, seconds / 2, traced=True),
            "Calls/s: 50 kB, 32 clients": await column(0, 32, 50_000, seconds / 2),
            "Calls/s: 5 MB, 4 clients": await column(0, 4, 5_000_000, seconds / 2),
            "Median ms, one client": await column(1, 1, 200, seconds / 4),
            "Median ms, modern era": await column(1, 1, 200, seconds / 4, modern=True),
            "Resident MB": resident,
            "Seconds until ready": {name: one.ready_seconds for name, one in running.items()},
        }
    cells = [[shape, *(got.get(name, "") for name in running), got[OURS] / got[peer]] for shape, got in rows.items()]
    table(title, ["", *running, f"Ours to {peer}"], cells)
    return rows[SMALL]


async def stdio(seconds: float) -> None:
    starters = {OURS: subjects.ours, NPM: subjects.npm_proxy, PYPI: subjects.pypi_proxy, FASTMCP: subjects.fastmcp}
    rates = await against("stdio upstream", starters | {BARE: subjects.bare}, subjects.ECHO, NPM, seconds)
    title = "Calls a second to a stdio server. Only the first audits them."
    bars(subjects.ROOT / "build/speed.svg", title, {name: rates[name] for name in starters})


async def http(seconds: float) -> None:
    with subjects.http_echo() as target:
        starters = {OURS: subjects.ours, FASTMCP: subjects.fastmcp, BARE: subjects.bare}
        await against("HTTP upstream", starters, target, BARE, seconds)
