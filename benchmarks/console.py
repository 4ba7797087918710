"""Each page of the console, and what an open console costs relayed calls."""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack

import aiohttp

from benchmarks import subjects
from benchmarks.load import Client, drive, echo

PAGES = {
    "Overview, 24 hours": "?period=24h",
    "Overview, 90 days": "?period=90d",
    "Overview of one namespace, 7 days": "?period=7d&namespace=support",
    "Calls": "calls",
    "Calls of a tool, last week": "calls?tool=read_file&since=14d&until=7d",
    "Calls under three filters that few match": "calls?upstream=files&principal=workflow&outcome=denied",
    "Calls under two filters that none match": "calls?upstream=orders&tool=search_code",
    "Text search, a full page": "calls?contains=delivery",
    "A call": "calls/{call_id}",
    "Its receipt": "calls/{call_id}/receipt",
    "Its session": "calls/{call_id}/session",
    "Memory search": "memory?namespace=support&query=delivery",
    "Tools": "tools",
    "Tokens": "tokens",
}
ROWS = [*PAGES, "Relayed calls/s with the overview and the tail open, to without", "The same during a text search"]


async def _get(http: aiohttp.ClientSession, page: str) -> float:
    began = time.perf_counter()
    async with http.get(f"/ui/{page}", raise_for_status=True) as response:
        await response.read()
    return (time.perf_counter() - began) * 1000


async def _beside(clients: list[Client], http: aiohttp.ClientSession, tabs: dict[str, float], seconds: float) -> float:
    """The calls per second while each tab loads its page again every so many seconds."""

    async def watch(page: str, every: float) -> None:
        while True:
            await _get(http, page)
            await asyncio.sleep(every)

    watching = [asyncio.create_task(watch(*tab)) for tab in tabs.items()]
    figures = await drive(clients, echo(200), seconds)
    for task in watching:
        task.cancel()
    await asyncio.gather(*watching, return_exceptions=True)
    await asyncio.sleep(0.3)
    return figures.per_second


async def measure(environment: dict[str, str], call_id: str, seconds: float) -> list[float]:
    """A figure for each of ROWS."""
    async with AsyncExitStack() as stack:
        proxy = stack.enter_context(subjects.ours(subjects.ECHO, variables=environment))
        admin = subjects.cli(environment, "token", "create", "ops", "--scope", "admin").strip()
        http = aiohttp.ClientSession(f"http://127.0.0.1:{proxy.port}", headers={"Authorization": f"Bearer {admin}"})
        await stack.enter_async_context(http)
        times = [
            statistics.median([await _get(http, page.format(call_id=call_id)) for _ in range(5)])
            for page in PAGES.values()
        ]
        clients = [await Client(proxy.port, proxy.token).open() for _ in range(32)]
        kinds = ({}, {"?period=24h": 10, "calls?live=1": 1}, {"calls?contains=absent": 0})
        rounds = [[await _beside(clients, http, tabs, seconds) for tabs in kinds] for _ in range(3)]
        alone, *others = map(statistics.median, zip(*rounds, strict=True))
        return [*times, *(other / alone for other in others)]
