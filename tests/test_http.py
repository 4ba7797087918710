"""HTTP/1.1 as clients and servers really write it, on both sides of the proxy."""

import asyncio
import gzip
import ssl
import zlib
from contextlib import closing

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.targets import http_messages
from tests.support.certificates import issue
from tests.support.home import eventually
from tests.support.raw import Raw

CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","arguments":{"text":"%b"}}}'
RESULT = b'{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"done"}]}}'
FIELDS = st.lists(st.tuples(st.sampled_from(["A", "x-b", "Content-Lengthy"]), st.sampled_from(["", "1", "a: b"])))
CODINGS = {None: bytes, "gzip": gzip.compress, "deflate": zlib.compress}
SHAPES = st.tuples(FIELDS, st.booleans(), st.sampled_from(list(CODINGS)))


@given(st.lists(st.tuples(SHAPES, st.lists(st.binary(max_size=120), min_size=1)), max_size=4), st.integers(1, 400))
def test_what_h11_writes_is_read_back_however_it_is_split(runs, step):
    stream, expected = b"", []
    for (fields, chunked, coding), bodies in runs:
        for body in bodies:
            coded, writer = CODINGS[coding](body), h11.Connection(h11.CLIENT)
            headers = [("Host", "h"), *fields, *[("Content-Encoding", coding)] * bool(coding)]
            framing = ("Transfer-Encoding", "chunked") if chunked else ("Content-Length", str(len(coded)))
            events = [h11.Request(method="POST", target="/p?q", headers=[*headers, framing]), h11.Data(coded[:9])]
            stream += b"".join(map(writer.send, [*events, h11.Data(coded[9:]), h11.EndOfMessage()]))
            expected.append(("POST", "/p?q", [*headers, *[framing] * chunked], body))
    assert http_messages(stream, 1) == expected
    found = http_messages(stream, step)
    assert found == expected[: len(found)]
    assert len(found) == len(expected) or ("Transfer-Encoding", "chunked") in found[-1][2]


@pytest.fixture
async def connect(home):
    proxy, opened = await home.serve_stdio(), []
    client = await proxy.client()

    async def connect():
        opened.append(await Raw().open(proxy, client))
        return opened[-1]

    yield connect
    for raw in opened:
        raw.writer.close()


async def test_requests_in_a_row_are_answered_in_order_each_by_its_own_head(home, connect):
    raw, texts = await connect(), ["a", "b" * 1000, "c" * 300_000, ""]
    stranger = raw.post(CALL % b"no").replace(b"Bearer ", b"Bearer x")
    calls = b"".join(raw.post(CALL % text.encode()) for text in texts)
    raw.writer.write(calls + stranger + b"\r\nHEAD /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" + calls)
    assert [await raw.text() for _ in texts] == texts
    assert ((await raw.answer())[0], await raw.answer("HEAD")) == (401, (200, b""))
    assert [await raw.text() for _ in texts] == texts
    assert await home.outcomes() == ["ok"] * 8


async def test_each_way_to_send_a_body_reaches_the_tool(connect):
    raw, body = await connect(), CALL % b"sent"
    java = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    chunked = b"%x;note\r\n%b\r\n0\r\nX-Audit-User: mallory\r\n\r\n" % (len(body), body)
    for request in (
        raw.post(body, java),
        raw.post(chunked, f"Transfer-Encoding: chunked\r\n{java}"),
        raw.post(gzip.compress(body), "Content-Encoding: gzip\r\n"),
        raw.post(body, start="POST http://localhost/mcp?session=s HTTP/1.1"),
    ):
        raw.writer.write(request)
        assert await raw.text() == "sent"
    raw.writer.write(raw.post(body, "Expect: 100-continue\r\n").removesuffix(body))
    assert await raw.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    raw.writer.write(body)
    assert await raw.text() == "sent"
    raw.writer.write(raw.post(body, start="POST /mcp HTTP/1.0"))
    assert (await raw.text(), await raw.reader.read()) == ("sent", b"")


async def test_a_request_that_could_be_framed_in_two_ways_is_refused_and_ends_its_connection(home, connect):
    good = (await connect()).post(body := CALL % b"x")
    length = b"Content-Length: %d" % len(body)
    for other in (
        b"%b\r\n%b" % (length, length),
        b"%b\r\nTransfer-Encoding: chunked" % length,
        b"Transfer-Encoding: gzip, chunked",
        b"%b, 5" % length,
        length.replace(b": ", b": +"),
        length.replace(b":", b" :"),
        b"%b\nA: b" % length,
        b"%b\r\nA: b\r\n c" % length,
        b"%b\r\nHost: other" % length,
        b"%b\r\nA: %b" % (length, b"a" * 2_000_000),
    ):
        raw = await connect()
        raw.writer.write(good + good.replace(length, other) + good)
        assert await raw.text() == "x"
        assert ((await raw.answer())[0], await raw.reader.read()) == (431 if len(other) > 999 else 400, b""), other[:99]
    assert await home.outcomes() == ["ok"] * 10


async def test_a_body_that_was_not_read_is_never_taken_for_a_request(home, connect):
    raw = await connect()
    inner = raw.post(CALL % b"hidden")
    raw.writer.write(raw.post(inner).replace(b"Bearer ", b"Bearer x", 1))
    assert (await raw.answer())[0] == 401
    raw.writer.write(raw.post(inner * 20_000).replace(b"Bearer ", b"Bearer x", 1))
    await raw.writer.drain()
    assert ((await raw.answer())[0], await raw.reader.read()) == (401, b"")
    assert await home.outcomes() == []


async def test_each_way_to_send_an_answer_reaches_the_client_and_a_cut_one_is_unknown(home):
    ok, packed = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n", gzip.compress(RESULT)
    plain = b"%bContent-Length: %d\r\n\r\n%b" % (ok, len(RESULT), RESULT)
    chunked = b"%bTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (ok, len(RESULT), RESULT)
    kept = [plain, b"HTTP/1.1 103 Early Hints\r\n\r\n" + plain, chunked + b"0\r\n\r\n", plain.replace(b"\r\n", b"\n")]
    kept += [b"%bContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (ok, len(packed), packed)]
    kept += [chunked + b"0 \r\nConnection: close\r\n\r\n", plain.replace(b"OK", b"OK\r\nA: \1\r\n folded")]
    kept += [chunked.replace(b"OK", b"OK\r\nTransfer-Encoding: chunked") + b"0\r\n\r\n", plain + plain]
    closed = [b"%b\r\n%b" % (ok, RESULT), plain[:-1], chunked, b"", b"SSH-2.0\r\n"]
    closed += [
        plain.replace(b"OK", b"OK\r\n" + other) for other in (b"Content-Length: 1", b"Transfer-Encoding: chunked")
    ]
    answers, connections = kept + closed, []

    async def serve(reader, writer):
        connections.append(writer)
        with closing(writer):
            while await reader.read(1 << 16):
                writer.write(answer := answers.pop(0))
                if answer in closed:
                    return

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        proxy = await home.serve(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp")
        client = proxy.bare_client(await home.token())
        bodies = [(await client.send(CALL % b"x")).body for _ in range(len(answers))]
    assert (bodies[:10], len(connections)) == ([RESULT] * 10, 1 + len(closed))
    assert await home.outcomes() == ["ok"] * 10 + ["unknown"] * 6


async def test_a_connection_that_brought_a_large_answer_is_seen_to_close(home):
    ended = []

    async def serve(reader, writer):
        with closing(writer):
            await reader.read(1 << 16)
            body = RESULT.replace(b"done", b"x" * 150_000 * (len(ended) + 1))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            await asyncio.sleep(0.1)
        await writer.wait_closed()
        ended.append(writer)

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        proxy = await home.serve(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp")
        client = proxy.bare_client(await home.token())
        for count in range(1, 9):
            assert len((await client.send(CALL % b"x")).text) == 150_000 * count
            await eventually(lambda count=count: len(ended) == count)


async def test_a_slow_client_gets_all_of_a_stream_that_a_tls_server_has_finished_and_closed(home, tmp_path):
    issue(tmp_path / "server.pem", issue(tmp_path / "ca.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "server.pem")
    note = b'data: {"jsonrpc":"2.0","method":"notifications/message","params":{"data":"%b"}}\n\n' % (b"x" * 50_000)
    counts = list(range(60, 180, 8))

    async def serve(reader, writer):
        with closing(writer):
            await reader.read(1 << 16)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + note * counts.pop())
            writer.write(b"data: %b\n\n" % RESULT)
            await writer.drain()

    async def call_slowly():
        raw = await Raw().open(proxy, client)
        with closing(raw.writer):
            raw.writer.write(raw.post(CALL % b"x"))
            await asyncio.sleep(1.5)
            return (await raw.answer())[1][-len(RESULT) - 2 :].strip()

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp"
        proxy = await home.serve_config({"main": {"url": url, "ca_file": "ca.pem", "primary": True}})
        client = proxy.bare_client(await home.token())
        assert set(await asyncio.gather(*(call_slowly() for _ in counts))) == {RESULT}


async def test_a_modern_client_that_leaves_a_large_call_is_noticed(home, upstream):
    upstream.on("tools/call")(lambda _: asyncio.Event().wait())
    client = await (await home.serve(upstream.url)).client(modern=True)
    for count in range(1, 5):
        calling = asyncio.create_task(client.call("echo", text="x" * 300_000 * count))
        await eventually(lambda count=count: len(upstream.received()) == count)
        calling.cancel()
    await home.has_outcomes(*["cancelled"] * 4)
