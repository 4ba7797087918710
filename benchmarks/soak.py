"""Ten minutes of calls while upstreams are killed. Memory, descriptors and children must end where they began."""

import asyncio
import itertools
import random
from contextlib import suppress

import orjson
import psutil

from benchmarks import subjects
from benchmarks.guests import configured
from benchmarks.load import Client, Unanswered, drive, echo
from benchmarks.report import table

MINUTES, NAMESPACES = 10, 4


async def _kill_children(proxy: subjects.Subject) -> None:
    chance = random.Random(0)
    while True:
        await asyncio.sleep(chance.uniform(1, 5))
        with suppress(psutil.NoSuchProcess, IndexError):
            chance.choice(proxy.process.children()).kill()


async def _restart(port: int) -> None:
    while True:
        with subjects.http_echo(port):
            await asyncio.sleep(15)


async def soak(_: float) -> None:
    entry, port, rows, failed = {"command": subjects.ECHO[0], "args": subjects.ECHO[1:]}, subjects.free_port(), [], 0
    servers = {"first": entry | {"primary": True}, "pipe": entry, "web": {"url": f"http://127.0.0.1:{port}/mcp"}}
    calls = itertools.cycle([*[echo(200), echo(200, "pipe__echo"), echo(200, "web__echo")] * 100, echo(50_000)])

    async def call(client: Client, number: int) -> None:
        nonlocal failed
        try:
            await next(calls)(client, number)
        except Unanswered:
            failed += 1
            await asyncio.sleep(0.05)

    with configured(servers) as proxy:
        tokens = [subjects.cli(proxy.environment, "token", "create", f"n{n}").strip() for n in range(NAMESPACES)]
        troubles = [asyncio.create_task(_restart(port))]
        clients = [await Client(proxy.port, token).open() for token in tokens * 8]
        troubles.append(asyncio.create_task(_kill_children(proxy)))
        made = 0
        for minute in range(1, MINUTES + 1):
            made += (await drive(clients, call, 60)).calls
            held = [proxy.resident_mb(), proxy.process.num_fds(), len(proxy.process.children())]
            rows.append([minute, f"{made:,}", f"{failed:,}", *held])
        for trouble in troubles:
            trouble.cancel()
        await asyncio.gather(*troubles, return_exceptions=True)
        table("A soak", ["minute", "calls", "failed", "resident MB", "descriptors", "children"], rows)
        outcomes = orjson.loads(subjects.cli(proxy.environment, "status", "--json"))["calls"]
        if (outcomes["ok"], sum(outcomes.values())) != (made - failed, made):
            raise AssertionError(f"the log does not hold exactly the calls that were made: {outcomes}")
        subjects.cli(proxy.environment, "verify")
