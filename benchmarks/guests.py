"""What merging costs: a guest's call beside the primary's, a long list, and a session for every call."""

import json
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import subjects
from benchmarks.load import Client, drive, echo
from benchmarks.relay import medians
from benchmarks.report import table
from tests.support.home import MEMORY_TOOLS

UPSTREAMS, TOOLS_EACH = 20, 50


@contextmanager
def configured(servers: dict, variables: dict[str, str] | None = None):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "servers.json")).write_text(json.dumps({"mcpServers": servers}))
        with subjects.ours([], "--config", str(path), variables=variables) as proxy:
            yield proxy


async def calls(seconds: float) -> None:
    rows = []
    with subjects.http_echo() as [url]:
        for kind, entry in (
            ("stdio", {"command": subjects.ECHO[0], "args": subjects.ECHO[1:]}),
            ("HTTP", {"url": url}),
        ):
            with configured({"first": entry | {"primary": True}, "guest": entry}) as proxy:
                for modern in (False, True):
                    clients = [await Client(proxy.port, proxy.token, modern=modern).open() for _ in range(32)]
                    got = await medians(
                        {name: (clients, echo(200, name)) for name in ("echo", "guest__echo")}, seconds / 2
                    )
                    primary, guest = got["echo"][0], got["guest__echo"][0]
                    rows.append([f"{kind}, {'modern' if modern else 'legacy'} client", primary, guest, primary / guest])
    table("A guest's call, 32 clients", ["", "primary, calls/s", "guest, calls/s", "a guest's cost"], rows)


async def many(seconds: float) -> None:
    entry = {"command": subjects.ECHO[0], "args": subjects.ECHO[1:], "env": {"TOOLS": TOOLS_EACH}}

    async def list_tools(client: Client, _: int) -> None:
        if len((await client.request("tools/list", {}))["tools"]) != UPSTREAMS * TOOLS_EACH + MEMORY_TOOLS:
            raise AssertionError("tools are missing")

    with configured({f"s{number}": entry for number in range(UPSTREAMS)}) as proxy:
        began = time.perf_counter()
        client = await Client(proxy.port, proxy.token).open()
        await list_tools(client, 0)
        first = (time.perf_counter() - began) * 1000
        listing = await drive([client], list_tools, seconds)
    table(
        f"tools/list over {UPSTREAMS} stdio upstreams and {UPSTREAMS * TOOLS_EACH:,} tools",
        ["the first, which starts them, ms", "later ones, p50 ms"],
        [[first, listing.p50_ms]],
    )


async def sessions(seconds: float) -> None:
    with subjects.ours(subjects.ECHO) as proxy:
        children, call = set(), echo(200)

        async def session_per_call(_: None, number: int) -> None:
            client = await Client(proxy.port, proxy.token).open()
            await call(client, number)
            client.close()
            if number % 100 == 1:
                children.update(child.pid for child in proxy.process.children())

        figures = await drive([None], session_per_call, seconds)
    table(
        "A new connection, initialize, list and call each time, as LangChain does",
        ["sessions", "p50 ms", "processes started"],
        [[f"{figures.calls:,}", figures.p50_ms, len(children)]],
    )


async def guests(seconds: float) -> None:
    for part in (calls, many, sessions):
        await part(seconds)
