"""The memory tools through /mcp, as a namespace fills up."""

import random

from benchmarks import subjects
from benchmarks.load import Client, drive
from benchmarks.report import table

VOCABULARY = [f"word{number}" for number in range(20_000)]


def sentence(number: int, length: int) -> str:
    """Word frequencies fall off as in real text."""
    chance = random.Random(number)
    return " ".join(VOCABULARY[int(len(VOCABULARY) ** chance.random()) - 1] for _ in range(length))


async def tool(client: Client, name: str, **arguments: object) -> dict:
    result = await client.request("tools/call", {"name": name, "arguments": arguments})
    return result["structuredContent"]["data"]


async def memory(seconds: float) -> None:
    stored = 0

    async def store(client: Client, _: int) -> None:
        nonlocal stored
        stored += 1
        await tool(client, "store_memory", text=f"{sentence(stored, 20)} unique{stored}")

    async def search(client: Client, number: int) -> None:
        wanted = f"unique{number * 7919 % stored + 1}"
        if not any(
            found["text"].endswith(wanted)
            for found in (await tool(client, "search_memories", query=f"{sentence(-number, 3)} {wanted}"))["results"]
        ):
            raise AssertionError("a unique word was not found")

    with subjects.ours(subjects.ECHO) as proxy:
        clients = [await Client(proxy.port, proxy.token).open() for _ in range(32)]
        rows = []
        for size in (1000, 10_000):
            filling = await drive(clients, store, 300, size - stored)
            writing, searching = (
                await drive(clients[:1], store, seconds, 100),
                await drive(clients[:1], search, seconds),
            )
            rows.append([f"{size:,}", filling.per_second, writing.p50_ms, searching.p50_ms])
        table("Memory", ["memories", "stores/s, 32 clients", "store p50 ms", "search p50 ms"], rows)
