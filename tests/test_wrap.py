"""`wrap` and `connect`: stdio in front."""

import asyncio
import json
import os
import shutil
import sys

import psutil
import pytest
from aiohttp import web

from mcp_audit_proxy.settings import UpstreamSettings
from mcp_audit_proxy.upstreams.child import Launcher
from tests.support.home import STDIO_SERVER, eventually, stdio_entry
from tests.support.http_server import event, text_result
from tests.support.pipe import Pipe


async def wrapped(home, *options, target=STDIO_SERVER, env=None, modern=False):
    return Pipe(await home.spawn("wrap", *options, "--", *target, env=env), modern=modern)


@pytest.fixture(params=["wrap", "connect"])
def piped(request, home):
    """Makes a stdio client of the scripted stdio server, by either command."""

    async def make(modern=False):
        if request.param == "wrap":
            return await wrapped(home, modern=modern)
        url, token = (await home.serve_stdio()).url, await home.token()
        return Pipe(await home.spawn("connect", url, env={"MCP_AUDIT_TOKEN": token}), modern=modern)

    return make


async def test_a_wrapped_server_sees_its_client_and_its_environment(home):
    pipe = await wrapped(home, "--name", "My Server", env={"API_KEY": "k"})
    await pipe.initialize({"roots": {}})
    environment = json.loads(await pipe.text("about"))["env"]
    assert (environment["API_KEY"], [name for name in environment if "MCP_AUDIT" in name]) == (
        "k",
        ["MCP_AUDIT_NAMESPACE"],
    )
    seen = json.loads(await pipe.text("history"))
    assert [(frame["method"], frame.get("id")) for frame in seen[:3]] == [
        *(("initialize", 0), ("notifications/initialized", None), ("tools/call", 1))
    ]
    assert "store_memory" not in json.dumps(await pipe.request("tools/list"))
    [child] = psutil.Process(pipe.process.pid).children()
    assert (await pipe.end(), pipe.heard, child.is_running()) == (0, [], False)
    calls = await home.calls()
    assert {(call["namespace"], call["upstream"], call["client"]) for call in calls} == {
        ("local", "My-Server", "desktop 1")
    }
    assert len({call["session"] for call in calls}) == 1


async def test_stdout_carries_only_frames_even_when_all_the_input_comes_at_once_from_a_file(home, tmp_path):
    frames = [
        {"id": 0, "method": "initialize", "params": {"protocolVersion": "2025-06-18", "capabilities": {}}},
        {"method": "notifications/initialized"},
        {"id": 1, "method": "tools/call", "params": {"name": "noisy"}},
        {"id": 2, "method": "tools/call", "params": {"name": "echo", "arguments": {"text": "slow", "seconds": 1}}},
    ]
    (script := tmp_path / "script").write_text(
        "\r\n\r\n".join(json.dumps({"jsonrpc": "2.0", **frame}) for frame in frames)
    )
    with script.open() as stdin:
        out, err = await (await home.spawn("wrap", "--", *STDIO_SERVER, stdin=stdin)).communicate()
    assert [(frame["id"], "result" in frame) for frame in map(json.loads, out.splitlines())] == [
        (n, True) for n in range(3)
    ]
    assert b"Welcome to the noisy server" in err


async def test_questions_progress_and_notices_come_down_the_one_line(home, piped):
    pipe = await piped()
    await pipe.initialize({"elicitation": {}})
    call = pipe.send("tools/call", {"name": "ask"})
    pipe.write(id=(await pipe.read())["id"], result={"action": "accept"})
    answer = await pipe.read()
    assert (answer["id"], "accept" in answer["result"]["content"][0]["text"]) == (call, True)
    await pipe.request("tools/call", {"name": "progress", "arguments": {"text": "x"}, "_meta": {"progressToken": 7}})
    assert [frame["params"]["progressToken"] for frame in pipe.heard] == [7, 7]
    await pipe.text("add_tool", name="fresh")
    assert (pipe.heard[2] if pipe.heard[2:] else await pipe.read())["method"] == "notifications/tools/list_changed"
    assert await home.outcomes() == ["ok"] * 3


@pytest.mark.parametrize("modern", [False, True], ids=["legacy", "modern"])
async def test_a_cancelled_call_is_recorded_and_gets_no_answer(home, piped, modern):
    pipe = await piped(modern)
    await (pipe.request("server/discover") if modern else pipe.initialize())
    slow = pipe.send("tools/call", {"name": "echo", "arguments": {"seconds": 60}})
    await eventually(lambda: home.leaves("request"))
    pipe.write(method="notifications/cancelled", params={"requestId": slow})
    assert await home.has_outcomes("cancelled")
    assert "notifications/cancelled" in await pipe.text("history")
    assert (await pipe.end(), pipe.heard) == (0, [])


async def test_bad_lines_are_answered_and_the_line_goes_on(home):
    pipe = await wrapped(home, env={"MCP_AUDIT_MAX_FRAME_BYTES": "2000"})
    await pipe.initialize()
    pipe.process.stdin.write(b"not json\n")
    assert (await pipe.read())["error"]["code"] == -32700
    assert "max_frame_bytes" in (await pipe.request("tools/call", {"name": "x" * 200_000}))["error"]["message"]
    assert await pipe.text("echo", text="fine") == "fine"
    assert await home.outcomes() == ["denied", "denied", "ok"]


async def test_six_wraps_start_on_one_empty_store_and_share_its_memory(home):
    async def work(number):
        pipe = await wrapped(home, "--memory", "--name", f"s{number}")
        await pipe.initialize()
        for _ in range(20):
            assert await pipe.text("echo", text=str(number)) == str(number)
        await pipe.text("store_memory", text=f"note {number}")
        return await pipe.end()

    assert await asyncio.gather(*map(work, range(6))) == [0] * 6
    alone = await wrapped(home, "--memory", target=())
    await alone.initialize()
    assert json.loads(await alone.text("get_memory_stats"))["data"]["total"] == 6
    assert (await home.outcomes(), (await home.verify())["status"]) == (["ok"] * 127, "intact")


@pytest.mark.parametrize(
    ("arguments", "env", "says"),
    [
        (("wrap", "--", "no-such-program"), {}, '"no-such-program" was not found'),
        (("wrap", "--", sys.executable, "-c", "exit('API_KEY is not set')"), {}, "status 1: API_KEY is not set"),
        (("wrap", "--", "true"), {"MCP_AUDIT_HOME": "/dev/null/x"}, "cannot use the data folder"),
        (("wrap", "--nmae", "x", "--", "true"), {}, "--nmae"),
        (("connect", "http://127.0.0.1/mcp"), {}, "MCP_AUDIT_TOKEN is not set"),
    ],
)
async def test_a_failure_to_start_is_the_answer_to_initialize(home, arguments, env, says):
    pipe = Pipe(await home.spawn(*arguments, env=env))
    assert says in (await pipe.initialize())["error"]["message"]
    await pipe.end()
    assert pipe.heard == []


async def test_connect_explains_a_bad_token_and_an_absent_proxy(home):
    proxy = await home.serve()
    pipe = Pipe(await home.spawn("connect", proxy.url, env={"MCP_AUDIT_TOKEN": "wrong"}))
    assert "401" in (await pipe.initialize())["error"]["message"]
    await proxy.stop()
    assert "cannot be reached" in (await pipe.initialize())["error"]["message"]


async def test_a_terminated_wrap_closes_its_calls_and_stops_its_child(home):
    pipe = await wrapped(home)
    await pipe.initialize()
    pipe.send("tools/call", {"name": "echo", "arguments": {"seconds": 60}})
    await eventually(lambda: home.leaves("request"))
    [child] = psutil.Process(pipe.process.pid).children()
    pipe.process.terminate()
    assert "shutting down" in (await pipe.read())["error"]["message"]
    assert (await pipe.process.wait(), child.is_running(), await home.outcomes()) == (0, False, ["unknown"])


async def test_a_wrapped_url_has_its_session_renewed_and_its_streams_resumed(home, upstream):
    @upstream.on("tools/call")
    async def _(seen):
        if seen.headers["Mcp-Session-Id"] == "session-1":
            return web.Response(status=404)
        if seen.frame["params"]["name"] == "broken":
            return web.Response(status=500, text="<h1>Oops</h1>")
        return await seen.stream(b"id: e1\ndata:\n\n")

    @upstream.on("GET")
    async def _(seen):
        if seen.headers.get("Last-Event-ID") != "e1":
            return web.Response(status=405)
        return await seen.stream(event(upstream.received()[-1].result(text_result("resumed"))))

    options = ("--header-env", "X-Api-Key", upstream.url)
    pipe = Pipe(await home.spawn("wrap", *options, env={"MCP_HEADER_X_API_KEY": "secret"}))
    await pipe.initialize()
    assert await pipe.text("echo") == "resumed"
    assert "HTTP 500 <h1>Oops" in (await pipe.request("tools/call", {"name": "broken"}))["error"]["message"]
    assert await pipe.end() == 0
    assert {seen.headers["X-Api-Key"] for seen in upstream.seen} == {"secret"}
    assert (len(upstream.received("initialize")), len(upstream.received("DELETE"))) == (2, 1)
    assert await home.outcomes() == ["error", "ok", "unknown"]


async def test_a_modern_stdio_client_gets_its_headers_made_for_it(home, upstream):
    @upstream.on("tools/list")
    async def _(seen):
        schema = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
        return seen.reply({"tools": [{"name": "query", "inputSchema": schema}]})

    pipe = Pipe(await home.spawn("wrap", upstream.url), modern=True)
    await pipe.request("tools/list")
    await pipe.text("query", region="zürich")
    headers = upstream.received()[0].headers
    assert (headers["Mcp-Name"], headers["Mcp-Param-Region"]) == ("query", "=?base64?esO8cmljaA==?=")


def test_a_command_is_found_as_windows_finds_it(tmp_path, monkeypatch):
    (folder := tmp_path / "Program Files").mkdir()
    (folder / "npx.cmd").touch(0o755)
    launcher = Launcher("main", UpstreamSettings(command="npx"), {"PATH": str(folder)}, 1024, candid=False)
    assert launcher.find_program() is None
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(shutil, "_win_path_needs_curdir", lambda *_: False, raising=False)
        windows.setenv("PATHEXT", os.pathsep.join([".exe", ".cmd"]))
        found = launcher.find_program()
    assert found == str(folder / "npx.cmd")


async def test_a_wrap_with_guests_alone_ends_with_its_input(home):
    pipe = Pipe(await home.spawn("wrap", "--config", home.write_config({"one": stdio_entry()})))
    await pipe.initialize()
    assert await pipe.text("one__echo", text="hi") == "hi"
    assert await asyncio.wait_for(pipe.end(), 10) == 0


async def test_a_400_reopens_a_lost_session_but_never_repeats_a_refused_call(home, upstream):
    lost = set()

    async def picky(seen):
        if seen.headers["Mcp-Session-Id"] in lost or seen.frame["params"].get("name") == "bad":
            error = {"code": -32602, "message": "row 3 is invalid"}
            return web.json_response({"jsonrpc": "2.0", "id": seen.frame["id"], "error": error}, status=400)
        return upstream.default(seen)

    upstream.handlers |= {"tools/call": picky, "ping": picky}
    config = home.write_config({"g": {"url": upstream.url}})
    for target, prefix in (([upstream.url], ""), (["--config", config], "g__")):
        upstream.seen.clear()
        lost.clear()
        await (pipe := Pipe(await home.spawn("wrap", *target))).initialize()
        assert (await pipe.request("tools/call", {"name": f"{prefix}bad"}))["error"]["message"] == "row 3 is invalid"
        [call] = upstream.received()
        lost.add(call.headers["Mcp-Session-Id"])
        assert await pipe.text(f"{prefix}echo") == "done"


async def test_connect_says_nothing_when_an_idle_proxy_dies(home):
    proxy = await home.serve_stdio()
    pipe = Pipe(await home.spawn("connect", proxy.url, env={"MCP_AUDIT_TOKEN": await home.token()}))
    await pipe.initialize()
    await pipe.text("echo", seconds=0.2)
    await proxy.stop(9)
    await asyncio.sleep(0.6)
    assert (await pipe.end(), pipe.heard) == (0, [])


async def test_a_stdin_that_does_not_block_is_not_taken_for_its_end(home):
    theirs, ours = os.pipe()
    os.set_blocking(theirs, False)
    process = await home.spawn("wrap", "--", *STDIO_SERVER, stdin=theirs)
    for number in (1, 2):
        os.write(ours, b'{"jsonrpc":"2.0","id":%d,"method":"server/discover"}\n' % number)
        assert (await Pipe(process).read())["id"] == number
    for end in (theirs, ours):
        os.close(end)
