"""Many clients in front of servers that know only one."""

import asyncio
import json

import psutil
import pytest

from tests.support.client import next_frame
from tests.support.home import eventually

both_eras = pytest.mark.parametrize("modern", [False, True], ids=["legacy", "modern"])
ASKABLE = {"elicitation": {}}


async def about(client):
    return json.loads((await client.call("about")).text)


async def history(client, method):
    return [frame for frame in json.loads((await client.call("history")).text) if frame.get("method") == method]


async def test_values_keep_their_bytes_though_the_frame_must_fit_on_one_line(home):
    client = await (await home.serve_stdio()).client()
    arguments = b'{"n": 9223372036854775809,"price":1.10,"cut":"\\ud83d"}'
    sent = b'{\r\n"jsonrpc": "2.0","id": 1.50,"method":"tools/call",\n"params": {\n"name":"raw","arguments": %b}}'
    answer = await client.send(sent % arguments)
    assert arguments.decode() in answer.text
    assert b'"id":1.50' in answer.body
    reply = '{"result":{"structuredContent":' + arguments.decode() + '},"jsonrpc":"2.0","id":ID}'
    assert (await client.call("verbatim", id="x", text=reply)).body == reply.replace("ID", '"x"').encode()


@pytest.mark.parametrize("id_last", [False, True])
async def test_long_lines_arrive_and_one_past_the_limit_fails_alone(home, id_last):
    client = await (await home.serve_stdio()).client()
    for size in (65_537, 5 << 20):
        answer = await client.call("big", size=size, id_last=id_last)
        assert (len(answer.text), answer.headers["Content-Type"]) == (pytest.approx(size, abs=99), "application/json")
    bystander = asyncio.create_task(client.call("echo", text="unharmed", seconds=2))
    assert "max_frame_bytes" in (await client.call("big", size=(32 << 20) + 1, id_last=id_last)).error["message"]
    assert (await bystander).text == "unharmed"
    assert len((await client.call("echo", text="y" * (5 << 20))).text) == 5 << 20
    assert sorted(await home.outcomes()) == ["ok"] * 4 + ["unknown"]


@pytest.mark.parametrize("result", ['{"x":NaN}', '{"x":"\xe9"}', '{"x":1,"x":2}'])
async def test_an_unreadable_answer_fails_its_call_at_once(home, result):
    client = await (await home.serve_stdio()).client()
    answer = await client.call("verbatim", text='{"jsonrpc":"2.0","id":ID,"result":' + result + "}")
    assert "withheld" in answer.error["message"]
    assert (await client.call("echo", text="next")).text == "next"


async def test_text_that_runs_into_an_answer_fails_its_call_unless_the_real_answer_follows(home):
    proxy = await home.serve_stdio()
    client, frame = await proxy.client(), '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"text":"PRIVATE"}]}}'
    assert "withheld" in (await client.call("verbatim", text=f"working...{frame}")).error["message"]
    assert (await client.call("verbatim", text=f"sending {frame}\n{frame}")).text == "PRIVATE"
    assert "PRIVATE" not in proxy.log.read_text()


async def test_a_call_that_is_cancelled_while_its_child_starts_is_never_sent(home):
    client = await (await home.serve_stdio("--env", "START_SECONDS=1.5")).client()
    await client.call("crash")
    call = asyncio.create_task(client.call("echo", id="late", text="unwanted"))
    await eventually(lambda: len(home.leaves("request")) == 2)
    await client.notify("notifications/cancelled", {"requestId": "late"})
    await call
    assert "unwanted" not in (await client.call("history")).text
    assert await home.outcomes("--tool", "echo") == ["cancelled"]


async def test_one_namespace_cannot_take_every_child(home):
    proxy, token = await home.serve_stdio(env={"MCP_AUDIT_MAX_CHILDREN": "2"}), await home.token()
    alice = await proxy.client(token=token, capabilities=ASKABLE)
    async with alice.stream(alice.call_frame("ask")):
        assert (await proxy.bare_client(token).request("initialize", {"capabilities": ASKABLE})).status == 503
        assert (await (await proxy.client("bob")).call("echo", text="room")).text == "room"


@both_eras
async def test_equal_ids_answered_in_reverse_reach_their_own_clients_and_records(home, modern):
    proxy = await home.serve_stdio()
    clients = [await proxy.client(namespace, modern=modern) for namespace in ("alice", "alice", "bob")]
    calls = (client.call("echo", id=0, text=f"for {n}", seconds=0.9 - n * 0.3) for n, client in enumerate(clients))
    for n, answer in enumerate(await asyncio.gather(*calls)):
        assert (answer.frames[0]["id"], answer.text) == (0, f"for {n}")
        assert all(f"for {n}" in record["frame"] for record in await home.records(answer.call_id))
    assert len(proxy.children()) == 2


@both_eras
async def test_clients_with_one_progress_token_see_only_their_own_progress(home, modern):
    proxy = await home.serve_stdio()
    clients = [await proxy.client(modern=modern) for _ in range(2)]
    calls = (client.call("progress", meta={"progressToken": "t"}, text=str(n)) for n, client in enumerate(clients))
    for n, answer in enumerate(await asyncio.gather(*calls)):
        expected = [{"progressToken": "t", "progress": step, "message": str(n)} for step in (1, 2)]
        assert [frame["params"] for frame in answer.frames[:-1]] == expected
        assert answer.text == str(n)


@both_eras
async def test_a_cancellation_reaches_the_child_under_the_id_that_it_knows(home, modern):
    proxy = await home.serve_stdio()
    client, other = await proxy.client(modern=modern), await proxy.client(modern=modern)
    bystander = asyncio.create_task(other.call("echo", id="mine", text="unharmed", seconds=2))
    call = asyncio.create_task(client.call("echo", id="mine", text="slow", seconds=60))

    async def arrived():
        return [frame for frame in await history(other, "tools/call") if "slow" in json.dumps(frame)]

    [request] = await eventually(arrived)
    if modern:
        call.cancel()
    else:
        await client.notify("notifications/cancelled", {"requestId": "mine", "reason": "bored"})
        assert (await call).body == b""
    [notice] = await eventually(lambda: history(other, "notifications/cancelled"))
    assert notice["params"]["requestId"] == request["id"]
    assert (await bystander).text == "unharmed"
    assert sorted(await home.outcomes("--tool", "echo")) == ["cancelled", "ok"]


async def test_the_late_answer_to_a_call_that_timed_out_becomes_its_outcome(home):
    client = await (await home.serve_stdio("--timeout", "1.5")).client()
    answer = await client.call("echo", text="late", seconds=2)
    assert await home.has_outcomes("ok")
    assert [record["leaf"].get("outcome") for record in await home.records(answer.call_id)] == [None, "unknown", "ok"]


async def test_a_client_that_can_be_questioned_has_a_child_of_its_own(home):
    proxy = await home.serve_stdio()
    client, plain = await proxy.client(capabilities=ASKABLE), await proxy.client()
    assert (await about(client))["pid"] != (await about(plain))["pid"]
    async with client.stream(client.call_frame("ask", id="unchanged")) as response:
        question = await next_frame(response)
        reply = {"jsonrpc": "2.0", "id": question["id"], "result": {"action": "decline"}}
        assert (await client.send(reply)).status == 202
        assert json.loads((await next_frame(response))["result"]["content"][0]["text"]) == reply
    assert "unchanged" in [frame["id"] for frame in await history(client, "tools/call")]
    assert len(await home.records(response.headers["X-Audit-Call-Id"])) == 4
    assert (await client.send(method="DELETE")).status == 200
    await eventually(lambda: len(proxy.children()) == 1)
    assert (await client.call("echo")).status == 404


@pytest.mark.parametrize(("options", "children"), [((), 2), (("--isolation", "session"), 3)])
async def test_a_child_is_initialized_once_for_a_namespace_and_version(home, options, children):
    proxy = await home.serve_stdio(*options)
    clients = [await proxy.client(version=version) for version in ("2025-11-25", "2025-11-25", "2025-06-18")]
    assert [client.welcome.result["protocolVersion"] for client in clients] == [c.version for c in clients]
    assert (
        len(await history(clients[1], "initialize")) == len(await history(clients[1], "notifications/initialized")) == 1
    )
    assert len(proxy.children()) == children


@both_eras
async def test_a_new_tool_is_announced_listed_and_callable(home, modern):
    proxy = await home.serve_stdio()
    client, other = await proxy.client(modern=modern), await proxy.client(modern=modern)
    listen = client.frame("subscriptions/listen", {"notifications": {"toolsListChanged": True}}, id="watch")
    async with client.stream(listen) if modern else client.listen() as response:
        if modern:
            assert (await next_frame(response))["method"] == "notifications/subscriptions/acknowledged"
        await other.call("add_tool", name="fresh")
        notice = await next_frame(response)
    assert notice["method"] == "notifications/tools/list_changed"
    assert not modern or notice["params"]["_meta"] == {"io.modelcontextprotocol/subscriptionId": "watch"}
    assert "fresh" in await client.tools()
    assert (await client.call("fresh", text="hi")).text == "hi"


async def test_one_sessions_subscriptions_and_log_level_do_not_undo_anothers(home):
    proxy = await home.serve_stdio()
    stays, leaves = await proxy.client(), await proxy.client()
    for client, level in ((stays, "debug"), (leaves, "error")):
        await client.request("resources/subscribe", {"uri": "file:///a"})
        await client.request("logging/setLevel", {"level": level})
    assert (await leaves.request("resources/unsubscribe", {"uri": "file:///a"})).result == {}
    assert await history(stays, "resources/unsubscribe") == []
    assert (await history(stays, "logging/setLevel"))[-1]["params"] == {"level": "debug"}
    async with stays.listen() as response:
        updated = await leaves.call("notify", method="notifications/resources/updated", params={"uri": "file:///a"})
        assert (await next_frame(response))["params"] == {"uri": "file:///a"}
    logged = await leaves.call("notify", method="notifications/message", params={"level": "info"})
    assert len(updated.frames) == len(logged.frames) == 1


@pytest.mark.parametrize(("capabilities", "most"), [({}, 1), (ASKABLE, 4)], ids=["shared", "own"])
async def test_200_sessions_that_are_never_ended_level_off(home, capabilities, most):
    proxy = await home.serve_stdio(env={"MCP_AUDIT_MAX_CHILDREN": "4"})
    token, process, used = await home.token(), psutil.Process(proxy.process.pid), []
    for round_ in range(200):
        client = await proxy.client(token=token, capabilities=capabilities)
        await client.tools()
        assert (await client.call("echo", text=str(round_))).text == str(round_)
        await client.close()
        if round_ in (49, 199):
            await eventually(lambda: len(proxy.children()) <= most)
            await asyncio.sleep(0.3)
            used.append((process.num_fds(), process.memory_info().rss))
    assert used[1][0] <= used[0][0] + 16
    assert used[1][1] <= used[0][1] + 12e6


@both_eras
async def test_a_crash_fails_its_call_and_the_next_gets_a_new_child(home, modern):
    client = await (await home.serve_stdio()).client(modern=modern)
    first = await about(client)
    assert "exited with status 3" in (await client.call("crash")).error["message"]
    assert (await about(client))["pid"] != first["pid"]
    assert await home.outcomes() == ["ok", "unknown", "ok"]


async def test_an_idle_child_expires_and_its_session_lives_on(home):
    proxy = await home.serve_stdio(env={"MCP_AUDIT_CHILD_IDLE_SECONDS": "0.5"})
    client = await proxy.client(capabilities=ASKABLE)
    await eventually(lambda: not proxy.children())
    assert (await history(client, "initialize"))[0]["params"]["capabilities"] == ASKABLE


async def test_a_busy_child_is_never_taken_to_make_room(home):
    proxy = await home.serve_stdio(env={"MCP_AUDIT_MAX_CHILDREN": "1"})
    alice, bob = await proxy.client(modern=True), await proxy.client("bob", modern=True)
    async with alice.stream(alice.call_frame("progress", meta={"progressToken": 1}, text="a", seconds=0.5)) as response:
        assert (await bob.call("echo")).status == 503
        assert b'"result"' in await response.read()
    assert (await bob.call("echo", text="now")).text == "now"


async def test_a_banner_and_a_flood_on_stderr_are_logged_under_the_upstreams_name(home):
    proxy = await home.serve_stdio()
    assert (await (await proxy.client()).call("noisy")).text == "through the noise"
    await proxy.stop()
    logged = [json.loads(line) for line in proxy.log.read_text().splitlines()]
    assert [line["line"] for line in logged if line["event"] == "stdout"] == ["Welcome to the noisy server!"]
    assert [line["upstream"] for line in logged if line["event"] == "stderr"] == ["main"] * 256


async def test_a_child_gets_its_namespace_and_nothing_else_of_the_environment(home, tmp_path):
    options = ("--env", "PASSED", "--env", "ROOT=/r/${namespace}", "--cwd", tmp_path / "data/${namespace}")
    proxy = await home.serve_stdio(*options, flags=["${namespace}"], env={"PASSED": "yes", "CLOUD_SECRET": "s"})
    alice, dots = await about(await proxy.client()), await about(await proxy.client(".."))
    assert (alice["cwd"], alice["argv"]) == (str(tmp_path / "data/alice"), ["alice"])
    assert {"PASSED": "yes", "ROOT": "/r/alice", "MCP_AUDIT_NAMESPACE": "alice"}.items() <= alice["env"].items()
    assert not {"CLOUD_SECRET", "MCP_AUDIT_HOME"} & alice["env"].keys()
    assert dots["cwd"].startswith(str(tmp_path / "data/_"))
    assert dots["env"]["MCP_AUDIT_NAMESPACE"] == ".."


@pytest.mark.parametrize("flag", ["legacy", "silent"])
async def test_a_modern_request_to_a_legacy_server_gets_the_400_that_makes_clients_fall_back(home, flag):
    proxy = await home.serve_stdio(flags=[flag])
    modern = await proxy.client(modern=True)
    for _ in range(2):
        answer = await modern.request("server/discover")
        assert (answer.status, answer.error["code"]) == (400, -32600)
    assert await history(await proxy.client(), "server/discover") == []


async def test_a_server_that_cannot_start_is_explained_without_its_paths(home):
    proxy = await home.serve("--", "sh", "-c", "echo /secret/path >&2; exit 7")
    answer = await proxy.bare_client(await home.token()).request("initialize", {"protocolVersion": "2025-11-25"})
    assert (answer.status, answer.error["message"]) == (
        502,
        'upstream "main" was not ready when it exited with status 7',
    )
    assert "/secret/path" in proxy.log.read_text()


async def test_a_long_quiet_call_is_kept_alive_and_stays_json(home):
    client = await (await home.serve_stdio()).client()
    answer = await client.call("echo", text="worth the wait", seconds=23.5)
    assert (answer.headers["Content-Type"], answer.body[:1], answer.text) == (
        "application/json",
        b" ",
        "worth the wait",
    )


async def test_a_stubborn_child_dies_with_its_process_group(home):
    proxy = await home.serve_stdio()
    grandchild = psutil.Process(int((await (await proxy.client()).call("linger")).text))
    [child] = proxy.children()
    assert await proxy.stop() == 0
    await eventually(
        lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in (child, grandchild))
    )
