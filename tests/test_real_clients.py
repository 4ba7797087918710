"""Other people's clients list and call other people's servers through the proxy, by every way in."""

import asyncio
import json
import sys

import pytest

from tests.support.home import COMMAND
from tests.support.tools import ROOT, TOOLS, program, tool_path

SCRIPTS = ROOT / "tests/clients"
CLIENTS = {
    "sdk2": lambda: [sys.executable, SCRIPTS / "sdk2.py"],
    "sdk1": lambda: [tool_path("sdk1/bin/python"), SCRIPTS / "sdk1.py", "sdk"],
    "langchain": lambda: [tool_path("sdk1/bin/python"), SCRIPTS / "sdk1.py", "langchain"],
    "agents": lambda: [tool_path("agents/bin/python"), SCRIPTS / "openai_agents.py"],
    "typescript": lambda: [program("node"), SCRIPTS / "typescript.cjs"],
}
WAYS = [
    *((client, "streamable_http") for client in CLIENTS),
    *((client, "sse") for client in ("sdk2", "sdk1", "typescript")),
    *((client, "wrap") for client in ("sdk2", "sdk1", "agents", "typescript")),
    *((client, "connect") for client in ("sdk2", "typescript")),
]


@pytest.mark.parametrize(("client", "way"), WAYS)
async def test_a_real_client_lists_and_calls_real_servers(home, tmp_path, client, way):
    (files := tmp_path / "files").mkdir()
    (files / "a.txt").write_text("from the disk")
    filesystem = [program("mcp-server-filesystem"), str(files)]
    read = ["read_text_file", {"path": str(files / "a.txt")}]
    calls, expected = [["store_memory", {"text": "hello"}]], ["queued"]
    if way == "wrap":
        arguments = [*COMMAND[1:], "wrap", "--memory", "--", *filesystem]
        connection = {"transport": "stdio", "command": COMMAND[0], "args": arguments, "env": home.environment}
        calls, expected = [*calls, read], [*expected, "from the disk"]
    else:
        servers = {
            "files": {"command": filesystem[0], "args": filesystem[1:]},
            "demo": {"command": program("mcp-server-everything"), "args": ["stdio"]},
        }
        proxy, token = await home.serve_config(servers), await home.token()
        calls += [[f"files__{read[0]}", read[1]], ["demo__echo", {"message": "there"}]]
        expected += ["from the disk", "Echo: there"]
        url = proxy.base + ("/sse" if way == "sse" else "/mcp")
        connection = {"transport": way, "url": url, "headers": {"Authorization": f"Bearer {token}"}}
        if way == "connect":
            command = {"command": COMMAND[0], "args": [*COMMAND[1:], "connect", url]}
            connection = {"transport": "stdio", **command, "env": {"MCP_AUDIT_TOKEN": token}}
    process = await asyncio.create_subprocess_exec(
        *(*CLIENTS[client](), json.dumps(connection), json.dumps(calls)),
        env=home.environment | {"NODE_PATH": str(TOOLS / "npm/node_modules")},
        stdout=asyncio.subprocess.PIPE,
    )
    names, texts = json.loads((await process.communicate())[0])
    assert {name for name, _ in calls} <= set(names)
    assert all(wanted in text for wanted, text in zip(expected, texts, strict=True))
    assert await home.outcomes() == ["ok"] * len(calls)
    assert (await home.verify())["status"] == "intact"
    if client == "langchain":
        assert len({call["session"] for call in await home.calls()}) == len(calls)
        assert len(proxy.children()) == len(servers)
