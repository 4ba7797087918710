"""The example workflows in real n8n, behind the proxy of the Compose file. `make n8n` runs this."""

import asyncio
import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from tests.support.home import eventually
from tests.support.loopback import Server
from tests.support.postgres import free_port
from tests.support.tools import PATH, ROOT, program, tool_path

TOKEN, TRIGGER_TOKEN = "a" * 32, "b" * 32
QUIET = ("DIAGNOSTICS", "VERSION_NOTIFICATIONS", "TEMPLATES", "LICENSE_AUTO_RENEW")

pytestmark = pytest.mark.timeout(600)


class ToolUser(Server):
    """Stands in for the model: it stores a statement, searches for a question, and then repeats the result."""

    def routes(self):
        return [web.post("/v1/messages", self._answer)]

    async def _answer(self, request):
        body = await request.json()
        last = body["messages"][-1]["content"]
        if isinstance(last, list) and last[0]["type"] == "tool_result":
            block, stop = {"type": "text", "text": json.dumps(last[0]["content"])}, "end_turn"
        else:
            said = last if isinstance(last, str) else last[0]["text"]
            wanted, arguments = (
                ("search_memories", {"query": said}) if "?" in said else ("store_memory", {"text": said})
            )
            [name] = [tool["name"] for tool in body["tools"] if tool["name"].endswith(wanted)]
            block, stop = {"type": "tool_use", "id": "toolu_1", "name": name, "input": arguments}, "tool_use"
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "stop_reason": stop}
        return web.json_response(message | {"content": [block], "usage": {"input_tokens": 1, "output_tokens": 1}})


class N8n:
    def __init__(self, home, folder):
        self._home, self._folder, port = home, folder, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._environment = {f"N8N_{name}_ENABLED": "false" for name in QUIET} | {
            "PATH": PATH,
            "HOME": str(folder),
            "N8N_DISABLED_MODULES": "mcp-registry,community-packages",
            "N8N_LISTEN_ADDRESS": "127.0.0.1",
            "N8N_PORT": str(port),
        }

    async def spawn(self, *arguments, **options):
        command = [program("node"), tool_path("n8n/node_modules/n8n/bin/n8n"), *arguments]
        self._home.processes.append(await asyncio.create_subprocess_exec(*command, env=self._environment, **options))
        return self._home.processes[-1]

    async def run(self, *arguments):
        process = await self.spawn(*arguments, stdout=asyncio.subprocess.PIPE)
        said = (await process.communicate())[0].decode()
        assert process.returncode == 0, said
        return said

    async def take(self, what, text):
        (file := self._folder / f"{what}.json").write_text(text)
        await self.run(f"import:{what}", f"--input={file}")


async def test_the_three_workflows(home, tmp_path):
    n8n, model = N8n(home, tmp_path), await ToolUser().start()
    [upstream] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/n8n.md").read_text(), re.S)
    config = (ROOT / "deploy/compose/n8n/audit.toml").read_text() + upstream.replace("http://n8n:5678", n8n.url)
    home.environment |= {"N8N_TOKEN": TOKEN, "ADMIN_TOKEN": "c" * 32, "TRIGGER_TOKEN": TRIGGER_TOKEN}
    home.environment["PATH"] = f"{Path(sys.executable).parent}:{PATH}"
    proxy = await home.serve_toml(config)
    credentials = [
        ("auditProxy", "Audit proxy", "httpBearerAuth", {"token": TOKEN}),
        ("triggerToken", "Trigger token", "httpBearerAuth", {"token": TRIGGER_TOKEN}),
        ("anthropic", "Anthropic", "anthropicApi", {"apiKey": "none", "url": model.url}),
    ]
    await n8n.take(
        "credentials", json.dumps([dict(zip(("id", "name", "type", "data"), one, strict=True)) for one in credentials])
    )
    workflows = {file.stem: json.loads(file.read_text()) for file in (ROOT / "deploy/n8n").glob("*.json")}
    workflows["chat-agent"]["nodes"][1]["parameters"]["public"] = True
    await n8n.take("workflow", json.dumps([*workflows.values()]).replace("http://audit-proxy:8000", proxy.base))

    await n8n.run("execute", "--id=auditedCalls")
    calls = await home.calls("--session", "1")
    assert [(call["upstream"], call["tool"], call["outcome"]) for call in calls] == [
        ("orders", "look_up_order", "ok"),
        ("memory", "store_memory", "ok"),
    ]
    auditor = await proxy.client(token=await home.token("n8n", "--scope", "audit"))
    [session] = (await auditor.data("get_cost_summary", session_id="1"))["sessions"]
    assert (session["tool_calls"], session["tools_used"]) == (2, ["look_up_order", "store_memory"])

    for name in ("auditedAgent", "auditedServer"):
        await n8n.run("publish:workflow", f"--id={name}")
    await n8n.spawn("start")
    async with aiohttp.ClientSession() as http:

        async def chat(user, text):
            message = {"action": "sendMessage", "sessionId": user, "chatInput": text}
            with suppress(aiohttp.ClientConnectorError, aiohttp.ContentTypeError):
                async with http.post(f"{n8n.url}/webhook/audited-chat/chat", json=message) as response:
                    assert response.status != 500, await response.text()
                    return (await response.json()).get("output")

        assert "memory_id" in await eventually(lambda: chat("ada", "I drink oolong"), 120)
        assert "oolong" in await chat("ada", "What do I drink?")
        assert "oolong" not in await chat("bob & co", "What do I drink?")
    chats = [call for call in await home.calls() if "/" in call["namespace"]]
    assert [call["namespace"] for call in chats] == ["n8n/ada", "n8n/ada", "n8n/bob & co"]
    assert [call["session"] for call in chats] == ["2", "3", "4"]

    client = await proxy.client(path="/mcp/n8n")
    [calculator] = await client.tools()
    assert "42" in (await client.call(calculator, input="6 * 7")).text
    assert "56" in (await (await proxy.client("erin")).call(f"n8n__{calculator}", input="7 * 8")).text
    assert await home.outcomes("--upstream", "n8n") == ["ok", "ok"]
    assert (await home.verify())["status"] == "intact"
    await model.close()
