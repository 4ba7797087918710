"""In front of a server that does its own OAuth, with no client changed."""

import json
import re

from aiohttp import web
from yarl import URL


async def test_tokens_and_challenges_are_relayed_only_on_request_and_never_our_own(home, issuer, upstream):
    token = issuer.token()
    await (await (await home.serve_toml(issuer.toml(), upstream.url)).client(token=token)).call("echo")
    proxy = await home.serve_toml(issuer.toml(), "--forward-token", upstream.url)
    await (await proxy.client()).call("echo")
    await (client := await proxy.client(token=token)).call("echo")
    assert [seen.headers.get("Authorization") for seen in upstream.received()] == [None, None, f"Bearer {token}"]

    for status, challenge in ((401, 'Bearer error="invalid_token"'), (403, 'Bearer error="insufficient_scope"')):

        @upstream.on("tools/call")
        async def _(seen, status=status, challenge=challenge):
            return web.Response(status=status, headers={"WWW-Authenticate": challenge})

        answer = await client.call("echo")
        assert (answer.status, answer.headers["WWW-Authenticate"]) == (status, challenge)
    assert await home.outcomes() == ["ok", "ok", "ok", "error", "error"]


async def test_our_metadata_stands_in_where_the_server_has_none(home, issuer, upstream):
    @upstream.on("GET")
    async def _(seen):
        return web.Response(status=404)

    proxy = await home.serve_toml(issuer.toml(), "--pass-path", "/.well-known/*", upstream.url)
    answer = await proxy.bare_client(None, "/.well-known/oauth-protected-resource/mcp").send(method="GET")
    assert (len(upstream.seen), answer.frames[0]["resource"]) == (1, proxy.url)


async def test_the_mcp_path_and_the_admin_port_can_move(home, upstream):
    proxy = await home.serve("--mcp-path", "/api/v1", "--admin-port", "0", upstream.url)
    proxy.base = proxy.url.removesuffix("/api/v1")
    assert (await (client := await proxy.client(path="/api/v1")).call("echo")).text == "done"
    assert (await proxy.bare_client(client.token).call("echo")).status == 404
    assert (await proxy.bare_client(None, "/healthz").send(method="GET")).status == 404
    while not (found := re.search(rb"(http://\S+)/readyz", line := await proxy.process.stdout.readline())):
        assert line
    proxy.base = found[1].decode()
    assert (await proxy.bare_client(None, "/readyz").send(method="GET")).status == 200
    assert (await proxy.bare_client(client.token, "/api/v1").call("echo")).status == 404


async def test_a_passed_path_carries_oauth_and_no_call(home, upstream):
    reached = []

    async def anything(request):
        reached.append((request.path_qs, await request.read(), request.headers.get("Authorization")))
        return web.json_response({"issuer": "x"}, headers={"Cache-Control": "no-store"})

    await upstream.close()
    upstream.handle = anything
    await upstream.start()
    proxy = await home.serve(
        "--pass-path", "/*", "--header", "Authorization: Bearer theirs", "--mcp-path", "/in", upstream.url
    )
    proxy.base = proxy.url.removesuffix("/in")

    async def send(path, body=None):
        client = proxy.bare_client(None)
        client.url = URL(proxy.base + path, encoded=True)
        return await client.send(body, method="POST" if body else "GET")

    fine = [
        ("/.well-known/x?a=b", b""),
        ("/token", b"grant_type=code&code=a%2Fb"),
        ("/register", b'{"client_name":"x"}'),
    ]
    for path, body in fine:
        answer = await send(path, body)
        assert (answer.frames, answer.headers["Cache-Control"]) == ([{"issuer": "x"}], "no-store")
    call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo"}})
    bodies = [call.encode(), f"[{call}]".encode(), call.encode("utf-16"), call.upper().encode(), b"method=tools/call"]
    bodies += [rb'{"\u006dethod":"tools/call"}', b"\xef\xbb\xbf" + call.encode()]
    barred = [("/token", body) for body in bodies]
    barred += [(path, None) for path in ("/mcp", "/MCP/", "/x/../mcp", "/%6dcp", "/x?method=tools/call")]
    assert [(await send(*one)).status for one in barred] == [403] * len(barred)
    assert reached == [(path, body, None) for path, body in fine]
