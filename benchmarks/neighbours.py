"""What large frames, readers that do not read and idle streams cost the calls beside them; and bytes stored."""

import asyncio
import multiprocessing
import resource
from pathlib import Path

from benchmarks import subjects
from benchmarks.load import Client, drive, echo, prose
from benchmarks.report import table

LARGE, STALLED, STREAMS = 5_000_000, 50, 5000


async def _beside(proxy: subjects.Subject, name: str, seconds: float) -> list:
    async def peak_mb() -> float:
        return max([await asyncio.sleep(0.05, proxy.resident_mb()) for _ in range(int(seconds * 20))])

    client = await Client(proxy.port, proxy.token).open()
    figures, resident = await asyncio.gather(drive([client], echo(200), seconds), peak_mb())
    return [name, figures.p50_ms, figures.p99_ms, resident]


def _large_calls(port: int, token: str) -> None:
    async def work() -> None:
        await drive([await Client(port, token).open() for _ in range(4)], echo(LARGE), 60)

    asyncio.run(work())


async def _rows(seconds: float):
    with subjects.ours(subjects.ECHO) as proxy:
        yield await _beside(proxy, "Nothing", seconds)
        idle = []
        for number in range(STREAMS // 500):
            token = subjects.cli(proxy.environment, "token", "create", f"idle-{number}").strip()
            idle += [await (await Client(proxy.port, token).open()).listen() for _ in range(500)]
        yield await _beside(proxy, f"{STREAMS:,} idle streams", seconds)
        for client in idle:
            client.close()
    with subjects.ours(subjects.ECHO) as proxy:
        other = subjects.cli(proxy.environment, "token", "create", "neighbour").strip()
        # In a process of their own, since reading such answers would hold up the small calls' client.
        elsewhere = multiprocessing.get_context("spawn").Process(target=_large_calls, args=(proxy.port, other))
        elsewhere.start()
        await asyncio.sleep(3)
        yield await _beside(proxy, "4 clients that echo 5 MB", seconds)
        elsewhere.kill()
        heavy = [await Client(proxy.port, other).open() for _ in range(STALLED)]
        for client in heavy:
            client.stop_reading()
        call = echo(LARGE)
        stalled = [asyncio.create_task(call(client, 0)) for client in heavy]
        await asyncio.sleep(10)
        yield await _beside(proxy, f"{STALLED} that leave 5 MB each unread", seconds)
        for client, task in zip(heavy, stalled, strict=True):
            task.cancel()
            client.close()


async def _stored(call, count: int) -> float:
    with subjects.ours(subjects.ECHO) as proxy:
        await drive([await Client(proxy.port, proxy.token).open() for _ in range(32)], call, 60, count)
        proxy.process.terminate()
        proxy.process.wait()
        return sum(file.stat().st_size for file in Path(proxy.environment["MCP_AUDIT_HOME"]).glob("audit.db*")) / count


async def neighbours(seconds: float) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
    rows = [row async for row in _rows(2 * seconds)]
    table("One client's small calls", ["Beside", "p50 ms", "p99 ms", "resident MB"], rows)
    kinds = {
        "200 B": (echo(200), 20_000),
        "50 kB of letters at random": (echo(50_000), 2000),
        "50 kB of prose": (echo(50_000, filler=prose(50_000)), 2000),
    }
    table("Bytes stored for a call, each way", list(kinds), [[await _stored(*kind) for kind in kinds.values()]])
