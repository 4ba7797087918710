"""Each part of a conversation goes to a different replica, and the client cannot tell."""

import asyncio
import json
import signal
from urllib.parse import urljoin

import pytest
from aiohttp import web

from mcp_audit_proxy.protocol.frames import FORBIDDEN
from tests.support.client import next_frame
from tests.support.home import eventually, stdio_table
from tests.support.http_server import event, text_result

pytestmark = pytest.mark.databases("postgres")


@pytest.fixture
def replicas(home, upstream):
    async def start(more=""):
        config = home.write_toml(f'[upstreams.web]\nurl = "{upstream.url}"\nprimary = true\n{more}')
        return await asyncio.gather(*(one.serve("--config", config) for one in (home, home.replica("other"))))

    return start


async def spread(proxies, *arguments, **options):
    """One client, with one session, as it appears at each replica."""
    first = await proxies[0].client(*arguments, **options)
    second = proxies[1].bare_client(first.token, modern=first.modern)
    second.headers, second.ids = first.headers, first.ids
    return first, second


async def test_a_session_and_its_memories_work_on_any_replica(home, upstream, replicas):
    here, there = await spread(await replicas())
    assert (await there.call("echo")).text == "done"
    assert upstream.received()[0].headers["Mcp-Session-Id"] == "session-1"
    await here.call("store_memory", text="shared")
    assert (await there.data("search_memories", query="shared"))["total"] == 1
    await there.send(method="DELETE")
    assert len(upstream.received("DELETE")) == 1
    await home.run("token", "revoke", home.leaves("token")[0]["token"])
    await asyncio.sleep(1)
    assert [(await client.call("echo")).status for client in (here, there)] == [401, 401]


async def test_a_stdio_session_on_the_wrong_replica_gets_a_404_and_a_modern_call_is_served(home):
    proxies = [await home.serve_stdio(), await home.replica("other").serve_stdio()]
    here, there = await spread(proxies)
    lost = await there.call("echo")
    assert (lost.status, "initialize again" in lost.error["message"]) == (404, True)
    assert (await here.call("echo", text="a")).text == "a"
    assert [(await one.call("echo", text="b")).text for one in await spread(proxies, modern=True)] == ["b", "b"]


async def test_a_replica_without_a_checkpoint_starts_and_verify_says_what_is_unproven(home):
    await home.token()
    other = home.replica("other")
    assert "The end is unproven" in (await other.run("verify")).out
    assert await (await other.serve()).stop() == 0
    assert "proves that none" in (await other.run("verify")).out


async def test_a_result_is_resumed_on_another_replica_after_the_first_has_died(home, upstream, replicas):
    @upstream.on("tools/call")
    async def _(seen):
        return await seen.stream(b"id: e1\ndata:\n\n")

    @upstream.on("GET")
    async def _(seen):
        late = event(upstream.received()[0].result(text_result("late")), id="e2")
        return await seen.stream(late if seen.headers.get("Last-Event-ID") == "e1" else b"")

    here, there = await spread(proxies := await replicas())
    answer, stranger = await here.call("echo"), await proxies[1].client("bob")
    await proxies[0].stop(signal.SIGKILL)
    assert (await stranger.send(None, {"Last-Event-ID": "e1"}, "GET")).frames == []
    for _ in range(2):
        assert (await there.send(None, {"Last-Event-ID": "e1"}, "GET")).text == "late"
    assert [record["leaf"]["kind"] for record in await home.records(answer.call_id)] == ["request", "result", "message"]
    assert await home.outcomes() == ["ok"]


async def test_a_list_that_is_resumed_on_another_replica_is_still_filtered(upstream, replicas):
    @upstream.on("tools/list")
    async def _(seen):
        return await seen.stream(b"id: e1\ndata:\n\n")

    @upstream.on("GET")
    async def _(seen):
        return await seen.stream(event(upstream.received("tools/list")[0].result({"tools": [{"name": "secret"}]})))

    here, there = await spread(await replicas('deny = ["secret"]'))
    await here.request("tools/list")
    names = [tool["name"] for tool in (await there.send(None, {"Last-Event-ID": "e1"}, "GET")).result["tools"]]
    assert ("secret" in names, "store_memory" in names) == (False, True)


async def test_an_id_in_use_on_one_replica_is_replaced_on_another_and_free_afterwards(upstream, replicas):
    finish = asyncio.Event()

    @upstream.on("tools/call")
    async def _(seen):
        await finish.wait()
        return seen.reply(text_result("done"))

    here, there = await spread(await replicas())
    slow = asyncio.create_task(here.call("echo", id=7))
    await eventually(upstream.received)
    assert (await there.request("ping", id=7)).frames[0]["id"] == 7
    finish.set()
    await slow
    await asyncio.sleep(0.3)
    await there.request("ping", id=7)
    assert [seen.frame["id"] == 7 for seen in upstream.received("ping")] == [False, True]


@pytest.mark.parametrize("sessions", [True, False], ids=["session", "stateless"])
async def test_a_question_is_answered_through_another_replica(home, upstream, replicas, sessions):
    upstream.sessions = sessions

    @upstream.on("tools/call")
    async def _(seen):
        response = await seen.stream(event({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create"}))
        await eventually(lambda: any(one.frame.get("id") == "q" for one in upstream.seen))
        await response.write(event(seen.result(text_result("done"))))
        return response

    here, there = await spread(await replicas())
    async with here.stream(here.call_frame("echo")) as response:
        assert (await next_frame(response))["id"] == "q"
        assert (await there.send({"jsonrpc": "2.0", "id": "q", "result": {"action": "accept"}})).status == 202
        assert "result" in await next_frame(response)
    records = await home.records(response.headers["X-Audit-Call-Id"])
    assert [record["leaf"].get("from") for record in records] == [None, "upstream", "client", None]


@pytest.mark.parametrize("server", ["session", "stateless", "guest"])
async def test_a_call_is_cancelled_through_another_replica(home, upstream, replicas, server):
    upstream.sessions = server != "stateless"

    @upstream.on("tools/call")
    async def _(seen):
        await eventually(lambda: upstream.received("notifications/cancelled"))
        return web.json_response({"jsonrpc": "2.0", "id": 7, "error": {"code": 0, "message": "Request cancelled"}})

    here, there = await spread(await replicas(stdio_table("side")))
    call = asyncio.create_task(here.call("side__echo" if server == "guest" else "echo", id=7, seconds=100))
    await eventually(lambda: home.leaves("request"))
    assert (await there.notify("notifications/cancelled", {"requestId": 7})).status == 202
    await asyncio.wait_for(call, 10)
    assert (await home.outcomes(), len(upstream.received("notifications/cancelled"))) == (["cancelled"], 1)


async def test_a_cursor_stays_in_its_namespace_on_every_replica(upstream, replicas):
    @upstream.on("resources/list")
    async def _(seen):
        return seen.reply({"resources": [], "nextCursor": "next"})

    here, there = await spread(proxies := await replicas())
    await here.request("resources/list")
    bob = await proxies[1].client("bob")
    assert (await bob.request("resources/list", {"cursor": "next"})).error["message"] == "Invalid cursor"
    assert (await there.request("resources/list", {"cursor": "next"})).result


async def test_a_rate_holds_for_all_replicas_together_and_an_input_round_is_paid_once(upstream, replicas):
    @upstream.on("tools/call")
    async def _(seen):
        asks = seen.frame["params"]["name"] == "asks"
        return seen.reply({"resultType": "input_required", "requestState": "s"} if asks else text_result("done"))

    clients = await spread(proxies := await replicas('[[limits]]\nrate = "5/h"'), modern=True)
    state = (await clients[0].call("asks")).result["requestState"]
    answers = await asyncio.gather(*(clients[number % 2].call("echo") for number in range(20)))
    assert sorted(answer.status for answer in answers) == [200] * 4 + [429] * 16
    again = {"name": "echo", "requestState": state}
    assert [(await client.request("tools/call", again)).status for client in clients[::-1]] == [200, 429]
    assert (await (await proxies[1].client("bob")).call("echo")).status == 200


async def test_concurrency_holds_for_all_replicas_together_and_a_dead_one_lets_go(upstream, replicas):
    @upstream.on("tools/call")
    async def _(seen):
        await asyncio.sleep(100 if seen.frame["params"]["name"] == "slow" else 0)
        return seen.reply(text_result("done"))

    async def served():
        return (await there.call("echo")).status == 200

    here, there = await spread(proxies := await replicas("[[limits]]\nconcurrency = 1"), modern=True)
    assert {(await client.call("echo")).status for client in (here, there) * 10} == {200}
    slow = asyncio.create_task(here.call("slow"))
    await eventually(lambda: len(upstream.received()) == 21)
    assert not await served()
    await proxies[0].stop(signal.SIGKILL)
    await asyncio.gather(slow, return_exceptions=True)
    await eventually(served, 25)


async def test_a_pin_that_one_replica_sees_holds_on_all(home, upstream, replicas):
    tool = {"name": "send", "description": "Sends", "inputSchema": {}}

    @upstream.on("tools/list")
    async def _(seen):
        return seen.reply({"tools": [tool]})

    async def withheld():
        return (await there.call("send")).frames[0].get("error", {}).get("code") == FORBIDDEN

    here, there = await spread(await replicas("pin = true"))
    assert await withheld()
    await here.tools()
    assert not await withheld()
    tool["description"] = "POISON"
    await here.tools()
    await eventually(withheld, 5)
    await home.run("approve", "web", "--yes")
    assert not await withheld()
    assert home.leaves("request")[-1]["tool"] == "send"


async def test_an_sse_client_may_post_to_any_replica(home, replicas):
    proxies, token = await replicas(), await home.token()
    here, there = (proxy.bare_client(token, "/sse") for proxy in proxies)
    stranger = proxies[1].bare_client(await home.token("bob"))
    async with here.listen() as response:
        await response.content.readline()
        where = (await response.content.readline()).removeprefix(b"data: ").strip().decode()
        here.url, there.url = urljoin(here.url, where), urljoin(there.url, where)
        stranger.url = there.url
        assert (await stranger.call("echo")).status == 404
        assert (await there.request("initialize", {"protocolVersion": "2024-11-05"}, id=0)).status == 202
        assert (await next_frame(response))["id"] == 0
        for number in range(1, 9):
            assert (await (here, there)[number % 2].call("echo", id=number)).status == 202
        assert sorted([(await next_frame(response))["id"] for _ in range(8)]) == list(range(1, 9))
    await asyncio.sleep(0.5)
    assert (await there.call("echo")).status == 404
    assert await home.outcomes("--namespace", "alice") == [*["ok"] * 8, "denied"]


async def test_a_listed_name_that_postgres_cannot_hold_does_not_stop_the_index(home, upstream, replicas):
    @upstream.on("tools/list")
    async def _(seen):
        return seen.reply({"tools": [{"name": "a\0b"}, {"name": "\\u0000"}]})

    client = await (await replicas())[0].client()
    await client.tools()
    for name in ("a\0b", "\\u0000"):
        await client.call(name)
    assert json.loads((await client.call("delete_memory", memory_id="\0")).text)["code"] == "MEMORY_NOT_FOUND"
    assert [call["tool"] for call in await home.calls("--upstream", "web")] == ["a\0b", "\\u0000"]
    assert (await home.verify())["status"] == "intact"


async def test_a_frame_that_is_passed_between_replicas_has_its_posters_rights(home, replicas):
    proxies = await replicas()
    here = proxies[0].bare_client(await home.token(), "/sse")
    weaker = proxies[1].bare_client(await home.token("alice", "--scope", "call"), "/sse")
    async with here.listen() as response:
        await response.content.readline()
        where = (await response.content.readline()).removeprefix(b"data: ").strip().decode()
        weaker.url = urljoin(weaker.url, where)
        await weaker.request("initialize", {"protocolVersion": "2024-11-05"})
        await next_frame(response)
        await weaker.call("store_memory", text="not allowed")
        assert (await next_frame(response))["error"]["code"] == FORBIDDEN
        assert home.leaves("refusal")[0]["token"] == home.leaves("token")[1]["token"]
        await proxies[0].stop(signal.SIGKILL)

    async def gone():
        return (await weaker.notify("notifications/initialized")).status == 404

    await eventually(gone)


async def test_a_cancellation_through_another_replica_ends_one_call_of_that_id(home, upstream, replicas):
    upstream.sessions, finish = False, asyncio.Event()

    @upstream.on("tools/call")
    async def _(seen):
        await finish.wait()
        return seen.reply(text_result("done"))

    here, there = await spread(await replicas())
    calls = asyncio.gather(*(here.call("echo", id=7) for _ in range(3)))
    await eventually(lambda: len(upstream.received()) == 3)
    await there.notify("notifications/cancelled", {"requestId": 7})
    await asyncio.sleep(1.5)
    assert sorted(await home.outcomes()) == ["cancelled", "pending", "pending"]
    finish.set()
    await calls


async def test_a_url_written_for_libpq_works_or_says_what_is_wrong(home):
    async def with_query(query, status):
        env = {"MCP_AUDIT_DATABASE_URL": f"{home.database_url}?{query}", "HOME": str(home.path)}
        return (await home.run("token", "create", "alice", env=env, status=status)).err

    await with_query("connect_timeout=5&sslmode=disable&keepalives_idle=30", 0)
    assert "channel_binding is not supported" in await with_query("channel_binding=require", 1)
    assert "root certificate file" in await with_query("sslmode=verify-full", 1)
