"""Calls per second and latency beside the peers. The subjects take turns, and each figure is a median."""

import statistics
from contextlib import ExitStack
from itertools import chain

from benchmarks import subjects
from benchmarks.load import Client, drive, echo
from benchmarks.report import table

OURS, NPM, BARE = "mcp-audit-proxy", "npm mcp-proxy", "bare aiohttp relay"
ROUNDS = 3


async def medians(lanes: dict, seconds: float) -> dict:
    """For each name's clients and call, return the median calls per second and the median p50."""
    rounds: dict = {name: [] for name in lanes}
    for _ in range(ROUNDS):
        for name, (clients, call) in lanes.items():
            await drive(clients, call, seconds / 3)
            rounds[name].append(await drive(clients, call, seconds))
    return {
        name: (statistics.median(f.per_second for f in figures), statistics.median(f.p50_ms for f in figures))
        for name, figures in rounds.items()
    }


async def compare(running: dict, clients: int, size: int, seconds: float, *, modern: bool = False) -> dict:
    opened = {
        name: [await Client(subject.port, subject.token, modern=modern).open() for _ in range(clients)]
        for name, subject in running.items()
    }
    got = await medians({name: (some, echo(size)) for name, some in opened.items()}, seconds)
    for client in chain.from_iterable(opened.values()):
        client.close()
    return got


async def against(title: str, starters: dict, target: list[str], peer: str, seconds: float) -> None:
    with ExitStack() as stack:
        running = {name: stack.enter_context(start(target)) for name, start in starters.items()}
        many, one = await compare(running, 32, 200, seconds), await compare(running, 1, 200, seconds / 2)
        table(
            f"{title}, 200 characters",
            ["", "calls/s, 32 clients", f"to {peer}", "p50 ms, 1 client", "resident MB", "ready, s"],
            [
                [name, many[name][0], many[name][0] / many[peer][0], one[name][1], it.resident_mb(), it.ready_seconds]
                for name, it in running.items()
            ],
        )
        alone = await compare(running, 1, 200, seconds / 2, modern=True)
        table(f"{title}, modern era, 1 client", list(running), [[f"{figures[1]:.2f} ms" for figures in alone.values()]])
        shapes = {
            "modern era, 32 clients": await compare(running, 32, 200, seconds / 2, modern=True),
            "50 kB, 32 clients": await compare(running, 32, 50_000, seconds / 2),
            "5 MB, 4 clients": await compare(running, 4, 5_000_000, seconds / 2),
        }
        table(
            f"{title}, other shapes (calls/s)",
            ["", *running, f"ours to {peer}"],
            [[shape, *(f[0] for f in got.values()), got[OURS][0] / got[peer][0]] for shape, got in shapes.items()],
        )


async def stdio(seconds: float) -> None:
    starters = {OURS: subjects.ours, NPM: subjects.npm_proxy, BARE: subjects.bare}
    await against("stdio upstream", starters, subjects.ECHO, NPM, seconds)


async def http(seconds: float) -> None:
    with subjects.http_echo() as target:
        await against("HTTP upstream", {OURS: subjects.ours, BARE: subjects.bare}, target, BARE, seconds)
