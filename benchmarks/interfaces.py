"""Calls a second through each interface, with small and large frames, on both databases."""

from contextlib import AsyncExitStack

from benchmarks import subjects
from benchmarks.guests import configured
from benchmarks.lines import PipeClient, SseClient
from benchmarks.load import Client, drive, echo, prose
from benchmarks.locomo import tool
from benchmarks.report import table

SHAPES = {"200 B": (200, 32), "50 kB": (50_000, 32), "5 MB": (5_000_000, 4)}
MAX_MEMORY_CHARACTERS = 100_000


def remember(size: int):
    text = prose(size)
    return lambda client, number: tool(client, "store_memory", text=f"{number} {text}")


async def _rates(variables: dict[str, str], seconds: float) -> dict[str, list]:
    entry = {"command": subjects.ECHO[0], "args": subjects.ECHO[1:]}
    async with AsyncExitStack() as stack:
        proxy = stack.enter_context(configured({"first": entry | {"primary": True}, "guest": entry}, variables))
        environment = proxy.environment | {"MCP_AUDIT_TOKEN": proxy.token}

        async def own(modern: bool = False) -> list:
            return [await Client(proxy.port, proxy.token, modern=modern).open() for _ in range(32)]

        async def shared(opening) -> list:
            stack.push_async_callback((client := await opening).close)
            return [client] * 32

        def on_pipes(*arguments: str):
            return shared(PipeClient().open([*subjects.OURS, *arguments], environment))

        ways = {
            "HTTP, legacy era": (own, echo),
            "HTTP, modern era": (lambda: own(modern=True), echo),
            "A guest's tool": (own, lambda size: echo(size, "guest__echo")),
            "HTTP+SSE": (lambda: shared(SseClient().open(proxy.port, proxy.token)), echo),
            "`connect`": (lambda: on_pipes("connect", f"http://127.0.0.1:{proxy.port}/mcp"), echo),
            "`wrap`": (lambda: on_pipes("wrap", "--", *subjects.ECHO), echo),
            "`store_memory`": (own, lambda size: size <= MAX_MEMORY_CHARACTERS and remember(size)),
        }
        rates = {name: [] for name in ways}
        for name, (open_clients, call_of) in ways.items():
            clients = await open_clients()
            for size, count in SHAPES.values():
                if call := call_of(size):
                    await drive(clients[:count], call, seconds / 4)
                rates[name].append((await drive(clients[:count], call, seconds)).per_second if call else "")
        return rates


async def interfaces(seconds: float) -> None:
    on_sqlite = await _rates({}, seconds)
    with subjects.postgres_store() as store:
        on_postgres = await _rates(store, seconds)
    headings = [f"{database}, {shape}" for database in ("SQLite", "PostgreSQL") for shape in SHAPES]
    rows = [[name, *on_sqlite[name], *on_postgres[name]] for name in on_sqlite]
    table("Calls/s through each interface", ["", *headings], rows)
