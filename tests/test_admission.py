"""What must not reach an upstream does not, and its refusal is on the record."""

import asyncio
import gzip
import json
import time

import aiohttp
import pytest

from tests.support.home import eventually

CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo"}}'
BAD_FRAMES = [
    (b"[%b]" % CALL, -32600),
    (b"\xef\xbb\xbf" + CALL, -32600),
    (b'{"jsonrpc":"2.0","id":1,"method":"ping","method":"tools/call"}', -32600),
    (b'{"jsonrpc":"2.0","id":1,"method":"ping","\\u006dethod":"tools/call"}', -32600),
    (b'{"jsonrpc":"2.0","id":1,"method":"ping","Method":"tools/call"}', -32600),
    (b'{"jsonrpc":"2.0","id":1,"result":{},"METHOD":"tools/call"}', -32600),
    ('{"jsonrpc":"2.0","id":1,"method":"tools/call","paramſ":{}}'.encode(), -32600),
    (CALL.replace(b'"echo"', b'"echo","Name":"rm"'), -32600),
    (CALL.replace(b'"echo"', b'"echo","arguments":{"a":{"path":"x","path":"y"}}'), -32600),
    (CALL.replace(b'"echo"', b'"echo","_meta":{"MCP-audit-proxy/namespace":"bob"}'), -32600),
    (CALL.replace(b'"echo"', b'"echo","_meta":[]'), -32600),
    (CALL.replace(b'"echo"', b'"echo","arguments":' + b"[" * 100_000 + b"]" * 100_000), -32600),
    (CALL.replace(b'"id":1,', b""), -32600),
    (CALL.replace(b'"id":1', b'"id":null'), -32600),
    (CALL.replace(b'"id":1', b'"id":{}'), -32600),
    (CALL.replace(b'"id":1', b'"id":1,"result":{}'), -32600),
    (CALL.replace(b'{"name":"echo"}', b'["echo"]'), -32600),
    (CALL.replace(b'"tools/call"', b'["tools/call"]'), -32600),
    (CALL.replace(b"2.0", b"1.0"), -32600),
    (CALL.replace(b'"echo"', b"NaN"), -32700),
    (CALL.replace(b"echo", b"\xff"), -32700),
    (CALL.decode().encode("utf-16"), -32700),
    (CALL + CALL, -32700),
    (CALL[:-1], -32700),
    (b"", -32700),
]


@pytest.fixture
async def proxy(home, upstream):
    return await home.serve(upstream.url)


async def test_malformed_and_ambiguous_frames_are_refused_and_recorded(home, upstream, proxy):
    client = await proxy.client()
    before = len(upstream.seen)
    for body, code in BAD_FRAMES:
        answer = await client.send(body)
        assert (answer.status, answer.error["code"]) == (400, code), body[:100]
    assert len(upstream.seen) == before
    calls = await home.calls()
    assert [call["outcome"] for call in calls] == ["denied"] * len(BAD_FRAMES)
    assert (await home.records(calls[2]["call_id"]))[0]["frame"].encode() == BAD_FRAMES[2][0]
    assert (await client.send(CALL)).text == "done"
    assert (await home.verify())["status"] == "intact"


async def test_oversized_frames_are_refused_however_they_are_sent(home, upstream, proxy):
    client = await proxy.client()
    body = CALL.replace(b'"echo"', b'"%b"' % (b"x" * (32 << 20)))

    async def chunks():
        for start in range(0, len(body), 1 << 20):
            yield body[start : start + (1 << 20)]

    for data, headers in ((chunks(), {}), (gzip.compress(body), {"Content-Encoding": "gzip"})):
        answer = await client.send(data, headers)
        assert (answer.status, "max_frame_bytes" in answer.error["message"]) == (413, True)
    reader, writer = await asyncio.open_connection(*proxy.base[7:].split(":"))
    head = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {client.token}\r\nContent-Length: {1 << 40}"
    writer.write(f"{head}\r\n\r\n".encode())
    assert b" 413 " in await reader.readline()
    writer.close()
    assert (upstream.received(), await home.outcomes()) == ([], ["denied"] * 3)


async def test_a_body_that_an_upstream_could_decode_differently_is_refused(upstream, proxy):
    client = await proxy.client()
    for kind in ("application/json; charset=utf-7", "application/x-www-form-urlencoded"):
        assert (await client.send(CALL, {"Content-Type": kind})).status == 415
    assert not upstream.received()
    assert (await client.send(CALL, {"Content-Type": "Application/JSON; charset=UTF-8"})).text == "done"


async def test_the_body_decides_and_a_modern_header_must_agree_with_it(home, upstream, proxy):
    legacy, modern = await proxy.client(), await proxy.client(modern=True)
    assert (await legacy.send(CALL, {"Mcp-Method": "ping"})).text == "done"
    for headers in (
        {"Mcp-Method": "ping"},
        {"Mcp-Name": "other"},
        {"Mcp-Name": None},
        {"MCP-Protocol-Version": "2025-11-25"},
    ):
        answer = await modern.send(modern.call_frame("echo", id=5), headers)
        assert (answer.status, answer.frames[0]["id"], answer.error["code"]) == (400, 5, -32020)
    assert (await modern.send(modern.call_frame("écho"), {"Mcp-Name": "=?base64?w6ljaG8=?="})).text == "done"
    assert await home.outcomes() == ["ok", *["denied"] * 4, "ok"]


async def test_strangers_get_401_and_are_counted_rather_than_recorded(home, upstream, proxy):
    token = await home.token()
    for client in (proxy.bare_client(None), proxy.bare_client("wrong"), proxy.bare_client(None, f"/mcp?token={token}")):
        for _ in range(20):
            answer = await client.send(CALL)
            assert (answer.status, answer.headers["WWW-Authenticate"][:6]) == (401, "Bearer")
    await proxy.stop()
    tallies = [leaf["counts"] for leaf in home.leaves("tally")]
    assert len(tallies) <= 2
    assert sum(count for counts in tallies for count in counts.values()) == 60
    assert (upstream.seen, await home.calls()) == ([], [])


async def test_a_token_is_in_no_upstream_request_log_or_file(home, upstream, proxy):
    client = await proxy.client()
    await client.send(CALL, {"X-Api-Key": client.token})
    await proxy.bare_client("MARKER").send(CALL)
    reader, writer = await asyncio.open_connection(*proxy.base[7:].split(":"))
    writer.write(b"POST /mcp HTTP/1.1\r\nAuthorization : Bearer MARKER\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    await proxy.stop()
    everything = repr([(seen.request.raw_headers, seen.body) for seen in upstream.seen]).encode()
    everything += home.bytes_on_disk() + proxy.log.read_bytes()
    assert client.token.encode() not in everything
    assert b"MARKER" not in everything


async def test_a_revocation_reaches_a_running_proxy_and_its_streams_within_a_second(home):
    proxy = await home.serve_stdio()
    client, other = await proxy.client(), await proxy.client()
    async with client.listen() as response:
        await home.run("token", "revoke", (await home.run("token", "list", "--json")).objects()[0]["id"])
        await asyncio.sleep(1)
        assert (await client.call("echo")).status == 401
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    assert (await other.call("echo", text="still in")).text == "still in"
    assert [token["state"] for token in (await home.run("token", "list", "--json")).objects()] == ["revoked", "active"]


async def test_a_token_expires(home, proxy):
    client = await proxy.client(token=await home.token("alice", "--expires", "4s"))
    expires_us = home.leaves("token")[0]["expires"]
    await eventually(lambda: time.time() * 1e6 > expires_us)
    assert (await client.call("echo")).status == 401


async def test_a_token_sees_and_calls_only_what_its_scopes_allow(home, upstream, proxy):
    caller = await proxy.client(token=await home.token("alice", "--scope", "call"))
    rememberer = await proxy.client(token=await home.token("alice", "--scope", "memory"))
    assert await caller.tools() == ["echo"]
    assert await rememberer.tools() == [*await (await proxy.client()).tools()][1:]
    assert (await caller.call("store_memory", text="x")).status == 403
    assert (await rememberer.call("echo")).status == 403
    assert (await proxy.bare_client(rememberer.token, "/mcp/main").send(CALL)).status == 403
    assert not upstream.received()
    assert [(call["upstream"], call["outcome"]) for call in await home.calls()] == [
        ("memory", "denied"),
        *[("main", "denied")] * 2,
    ]


async def test_origin_and_host_are_checked_and_the_answer_names_the_setting(home, upstream):
    options = ("--allowed-host", "MCP.example.com", "--allowed-origin", "https://app.example.com/")
    client = await (await home.serve(*options, upstream.url)).client()
    for headers, setting in [
        ({"Host": "evil.example"}, "allowed_hosts"),
        ({"Host": "localhost.evil.example"}, "allowed_hosts"),
        ({"Origin": "https://evil.example"}, "allowed_origins"),
        ({"Origin": "null"}, "allowed_origins"),
    ]:
        answer = await client.send(CALL, headers)
        assert (answer.status, setting in answer.error["message"]) == (403, True)
    assert not upstream.received()
    for headers in ({"Host": "mcp.example.com:443"}, {"Origin": "http://localhost:6274"}, {"Host": "[::1]:1"}):
        assert (await client.send(CALL, headers)).status == 200
    preflight = await client.send(None, {"Origin": "https://app.example.com", "Authorization": None}, "OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, "https://app.example.com")


async def test_calls_past_the_limit_are_refused_at_once(home):
    client = await (await home.serve_stdio(env={"MCP_AUDIT_MAX_CALLS": "2"})).client()
    answers = await asyncio.gather(*(client.call("echo", seconds=1) for _ in range(3)))
    assert sorted((answer.status, "Retry-After" in answer.headers) for answer in answers) == [
        *[(200, False)] * 2,
        (503, True),
    ]


async def test_odd_values_in_a_well_formed_frame_never_fail_the_proxy(home):
    proxy = await home.serve()
    client = await proxy.client(path="/mcp/memory")
    client.headers["X-Audit-Session"] = "é" * 500
    for value in (None, 5, 1e308, 10**400, [], {"a": []}, "", "\ud83d", "x" * 100_000):
        params = dict.fromkeys(("name", "arguments", "requestId", "cursor", "protocolVersion", "clientInfo"), value)
        meta = dict.fromkeys(("progressToken", "traceparent", "io.modelcontextprotocol/clientInfo"), value)
        for method in ("tools/call", "tools/list", "initialize", "notifications/cancelled"):
            frame = client.frame(method, params | {"_meta": meta})
            if method.startswith("notifications"):
                del frame["id"]
            assert (await client.send(json.dumps(frame).encode())).status in (200, 202), frame
    assert (await home.verify())["status"] == "intact"
