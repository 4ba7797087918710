"""The official client and an official server, in both eras, notice nothing of the proxy."""

import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CreateMessageResult, ElicitResult, TextContent

from tests.support.tools import tool_path


@asynccontextmanager
async def connected(url, token, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


async def elicit(context, params):
    return ElicitResult(action="accept", content={"response": "yes", "name": "Ada", "color": "blue"})


async def sample(context, params):
    return CreateMessageResult(role="assistant", content=TextContent(type="text", text="Paris"), model="none")


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_questions_progress_and_memory_work_in_one_session(home, mode):
    command = (sys.executable, "-c", "from mcp_everything_server.server import mcp; mcp.run()")
    proxy = await home.serve("--cwd", tool_path("everything-server"), "--", *command)
    steps = []

    async def progress(done, total, message):
        steps.append(done)

    options = {"mode": mode, "elicitation_callback": elicit, "sampling_callback": sample}
    async with connected(proxy.url, await home.token(), **options) as client:

        async def text(tool, arguments=None, **more):
            return (await client.call_tool(tool, arguments, **more)).content[0].text

        if mode == "legacy":
            assert "Paris" in await text("test_sampling", {"prompt": "?"})
            assert "yes" in await text("test_elicitation", {"message": "?"})
        else:
            assert await text("test_input_required_result_multi_round") == "Ada likes blue."
        await text("test_tool_with_progress", progress_callback=progress)
        await text("store_memory", {"text": "it all works"})
        assert "it all works" in await text("search_memories", {"query": "working"})
        assert "static text" in (await client.read_resource("test://static-text")).contents[0].text
    assert steps == [0, 50, 100]
    assert await home.outcomes() == (["ok"] * 6 if mode == "legacy" else ["input_required"] * 2 + ["ok"] * 5)


async def test_a_large_result_reaches_a_client_that_caps_events(home):
    async with connected((await home.serve_stdio()).url, await home.token(), mode="legacy") as client:
        assert len((await client.call_tool("big", {"size": 3 << 20})).content[0].text) > 3_000_000
