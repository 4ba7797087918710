"""Past a stated limit a request is refused quickly, by a proxy whose memory is capped, and others are served on."""

import asyncio
import gzip
import json
import resource
import socket
import ssl
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.certificates import issue
from tests.support.client import MODERN
from tests.support.home import eventually
from tests.support.raw import Raw

MB = 1 << 20
CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"%b","arguments":%b}}'
TIGHT = {"MCP_AUDIT_MAX_FRAME_BYTES": str(8 * MB), "MCP_AUDIT_MAX_BUFFERED_BYTES": "1"}


def cap_memory(proxy, more_bytes):
    if not hasattr(resource, "prlimit"):
        pytest.skip("another process's limits can be set only on Linux")
    cap = psutil.Process(proxy.process.pid).memory_info().data + more_bytes
    resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (cap, cap))


def processor_seconds(proxy):
    return sum(psutil.Process(proxy.process.pid).cpu_times()[:2])


async def chunks(piece, count):
    for _ in range(count):
        yield piece


def memory_call(tool, **arguments):
    return CALL % (tool.encode(), json.dumps(arguments).encode())


async def test_each_limit_on_a_request_refuses_quickly_in_little_memory(home):
    proxy = await home.serve_stdio()
    client = await proxy.client()
    assert (await client.call("echo", text="warm")).text == "warm"
    assert await client.data("store_memory", text="warm")
    cap_memory(proxy, 400 * MB)
    deep, fact = {}, {"subject": "s", "predicate": "p", "value": "v", "excerpt": "v"}
    for _ in range(20):
        deep = {"in": deep}
    excesses = {
        "frame": (b" " * (33 * MB), {}),
        "chunked frame": (chunks(b" " * MB, 40), {}),
        "compressed frame": (gzip.compress(b" " * (100 * MB), 1) * 10, {"Content-Encoding": "gzip"}),
        "nesting": (CALL % (b"echo", b"[" * MB + b"]" * MB), {}),
        "digits": (CALL % (b"echo", b'{"n":%b}' % (b"9" * 8 * MB)), {}),
        "name": (CALL % (b"n" * MB, b"{}"), {}),
        "header": (CALL % (b"echo", b"{}"), {"X-Long": "x" * 140_000}),
        "memory's text": (memory_call("store_memory", text="word " * MB), {}),
        "metadata's size": (memory_call("store_memory", text="x", metadata={"k": "v" * MB}), {}),
        "metadata's depth": (memory_call("store_memory", text="x", metadata=deep), {}),
        "origins": (memory_call("store_memory", text="x", derived_from=["id"] * 100_000), {}),
        "fact's value": (memory_call("remember_fact", subject="s", predicate="p", value="v" * MB), {}),
        "facts at once": (memory_call("propose_facts", text="v", facts=[fact] * 10_000), {}),
    }
    for limit, (body, headers) in excesses.items():
        before = processor_seconds(proxy)
        answer = await client.send(body, headers)
        assert answer.status == 400 or "error" in answer.frames[0] or answer.result["isError"], limit
        assert processor_seconds(proxy) - before < 3, limit
    assert (await client.call("echo", text="served")).text == "served"
    assert ((await client.data("get_memory_stats"))["total"], (await home.verify())["status"]) == (1, "intact")


async def test_many_large_calls_take_turns_in_bounded_memory_and_small_ones_pass_them(home):
    proxy = await home.serve_stdio(env=TIGHT)
    client, text = await proxy.client(), "x" * (6 * MB)
    assert (await client.call("echo", text=text)).text == text
    cap_memory(proxy, 300 * MB)
    body = CALL % (b"echo", json.dumps({"text": text}).encode())

    async def large(number):
        return len((await client.send(body.replace(b'"id":1', b'"id":%d' % (100 + number), 1))).text)

    calls = [asyncio.create_task(large(number)) for number in range(50)]
    await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    assert (await client.call("echo", text="small")).text == "small"
    assert not all(call.done() for call in calls)
    assert await asyncio.gather(*calls) == [len(text)] * 50


async def test_a_request_of_unknown_length_keeps_only_the_room_that_it_uses(home):
    client = await (await home.serve_stdio(env=TIGHT)).client()

    async def call(number):
        frame = client.call_frame("echo", text=f"{number}" * 1_000_000, seconds=3)
        return (await client.send(chunks(json.dumps(frame).encode(), 1))).text[0]

    # Each would take the namespace's whole share, if it kept what it might have needed.
    first = asyncio.create_task(call(1))
    await eventually(lambda: home.leaves("request"))
    small = asyncio.create_task(client.call("echo", text="2" * 1_000_000))
    assert (await small).text[0] == "2"
    assert (first.done(), await first) == (False, "1")


@pytest.mark.parametrize("tls", [False, True])
async def test_readers_that_do_not_read_are_cut_and_their_results_stay_on_record(home, tmp_path, tls):
    issue(certificate := tmp_path / "proxy.pem", issue(authority := tmp_path / "authority.pem"))
    proxy = await home.serve_stdio(*["--tls-cert", certificate] * tls, env=TIGHT)
    token, url = await home.token(), urlsplit(proxy.url)
    body = json.dumps(proxy.bare_client(token, modern=True).call_frame("big", size=8_000_000))
    request = (
        f"POST /mcp HTTP/1.1\r\nHost: {url.netloc}\r\nAuthorization: Bearer {token}\r\nMcp-Name: big\r\n"
        f"Mcp-Method: tools/call\r\nMCP-Protocol-Version: {MODERN}\r\nContent-Type: application/json\r\n"
        f"Accept: application/json, text/event-stream\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    readers = []
    for _ in range(12):
        (reader := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        if tls:
            reader = ssl.create_default_context(cafile=authority).wrap_socket(reader, server_hostname=url.hostname)
        reader.connect((url.hostname, url.port))
        reader.sendall(request.encode())
        readers.append(reader)
    assert await home.has_outcomes(*["ok"] * 12, seconds=40)

    def connected():
        return sum(one.status == "ESTABLISHED" for one in psutil.Process(proxy.process.pid).net_connections())

    assert await eventually(lambda: 0 < connected() < 8)
    for reader in readers:
        reader.close()


async def test_a_reader_that_has_stopped_is_cut_and_one_that_only_crawls_is_not(home):
    sooner = "from mcp_audit_proxy.fronts import listener; listener._STOPPED_SECONDS = 2"
    home.command = [sys.executable, "-c", f"{sooner}; from mcp_audit_proxy.__main__ import main; main()"]
    proxy = await home.serve_stdio()
    client = await proxy.client()
    stopped, crawling = [await Raw().open(proxy, client) for _ in range(2)]
    for raw in (stopped, crawling):
        raw.writer.write(raw.post(CALL % (b"big", b'{"size":24000000}')))
    for _ in range(20):
        crawling.unread += await crawling.reader.readexactly(MB)
        await asyncio.sleep(0.25)
    assert len(await crawling.text()) > 23_999_000
    with suppress(ConnectionResetError):
        assert len(await stopped.reader.read()) < 20_000_000
    assert await home.outcomes() == ["ok"] * 2
    for raw in (stopped, crawling):
        raw.writer.close()
