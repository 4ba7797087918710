"""HTTP+SSE, on both sides."""

import asyncio
import json
import sys
from urllib.parse import urljoin

import pytest
from aiohttp import web

from tests.support.client import next_frame
from tests.support.home import eventually
from tests.support.http_server import event, text_result


async def announced(response):
    assert await response.content.readline() == b"event: endpoint\n"
    return (await response.content.readline()).removeprefix(b"data: ").strip().decode()


async def test_a_client_that_knows_only_sse_is_served_and_recorded(home, upstream):
    proxy = await home.serve(upstream.url)
    client, stranger = (
        proxy.bare_client(await home.token(), "/sse?session=label"),
        proxy.bare_client(await home.token("bob")),
    )
    assert (await client.request("initialize")).status == 405
    async with client.listen() as response:
        where = await announced(response)
        assert urljoin("https://ingress.example/team/sse", where).startswith("https://ingress.example/team/sse?")
        client.url = stranger.url = urljoin(client.url, where)
        assert (await stranger.call("echo")).status == 404
        for frame in (client.frame("initialize", {"protocolVersion": "2024-11-05"}), client.call_frame("echo")):
            assert (await client.send(frame)).status == 202
            assert "result" in await next_frame(response)
        assert (await client.send(b"[]")).status == 202
        assert (await next_frame(response))["error"]["code"] == -32600
    await eventually(lambda: upstream.received("DELETE"))
    assert (await client.call("echo")).status == 404
    assert await home.outcomes("--session", "label") == ["ok", "denied"]


async def test_an_open_sse_stream_does_not_hold_up_a_shutdown(home):
    proxy = await home.serve()
    async with proxy.bare_client(await home.token(), "/sse/memory").listen() as response:
        await announced(response)
        assert await proxy.stop() == 0
        assert (await response.read()).strip() == b""


def speak_sse(upstream, announce="/inside?sid=SECRET"):
    """Makes the scripted server an HTTP+SSE one, and returns its open streams."""
    streams = []

    @upstream.on("GET")
    async def _(seen):
        streams.append(await seen.stream(f"event: endpoint\ndata: {announce}\n\n".encode()))
        await asyncio.Event().wait()

    async def post(seen):
        if seen.request.path != "/inside":
            return web.Response(status=405)
        if seen.frame["params"].get("name") == "refused":
            return web.Response(status=413)
        if seen.frame["params"].get("name") == "drop":
            upstream.received("GET")[-1].request.transport.close()
        else:
            result = (
                text_result("over sse")
                if "name" in seen.frame["params"]
                else json.loads(upstream.default(seen).body)["result"]
            )
            await streams[-1].write(event(seen.result(result)))
        return web.Response(status=202)

    upstream.handlers |= dict.fromkeys(("initialize", "tools/list", "tools/call", "server/discover"), post)
    return streams


@pytest.mark.parametrize("options", [(), ("--transport", "sse")], ids=["found out", "told"])
async def test_an_sse_upstreams_url_never_reaches_the_client(home, upstream, options):
    streams = speak_sse(upstream)
    proxy = await home.serve(*options, upstream.url)
    modern = await proxy.client(modern=True)
    answers = [await modern.send(method="GET"), await modern.request("server/discover")]
    assert answers[1].status in (400, 405)
    streams.clear()
    client = await proxy.client()
    answers += [client.welcome, *[await client.call(name) for name in ("echo", "refused", "drop", "echo")]]
    assert (answers[-1].text, len(streams)) == ("over sse", 2)
    assert not any(b"SECRET" in answer.body for answer in answers)
    assert upstream.received()[0].headers["X-Audit-Namespace"] == "alice"
    assert await home.outcomes() == ["ok", "error", "unknown", "ok"]


async def test_credentials_are_not_posted_to_another_host_that_an_upstream_announces(home, upstream):
    speak_sse(upstream, f"http://localhost:{upstream.port}/inside")
    client = (await home.serve("--transport", "sse", upstream.url)).bare_client(await home.token())
    assert (await client.request("initialize", {"protocolVersion": "2024-11-05"})).status == 502
    assert not upstream.received("initialize")


async def test_the_sdks_own_sse_server_works_as_a_guest(home, unused_tcp_port):
    script = f"from mcp_audit_proxy.cli.demo_server import server; server.run('sse', port={unused_tcp_port})"
    home.processes.append(await asyncio.create_subprocess_exec(sys.executable, "-c", script))
    client = await (await home.serve_config({"shop": {"url": f"http://127.0.0.1:{unused_tcp_port}/sse"}})).client(
        modern=True
    )

    async def listed():
        return "shop__refund_order" in await client.tools()

    await eventually(listed, 40)
    assert (await client.call("shop__refund_order", order="A-1001")).text == "refunded 40 EUR"
