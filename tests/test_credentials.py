"""The proxy's own credentials towards upstreams, and TLS on both sides."""

import asyncio
import signal
import ssl
from base64 import b64encode
from contextlib import closing, suppress

import aiohttp
import pytest
from aiohttp import web

from tests.support.authorization_server import AuthorizationServer
from tests.support.certificates import issue
from tests.support.home import eventually
from tests.support.http_server import HttpServer
from tests.support.pipe import Pipe


async def login(home, *arguments):
    """Plays the person: opens the address that is printed."""
    process = await home.spawn("login", *arguments, env={"BROWSER": "true"})
    url = (await process.stderr.readline()).split()[-1].decode()
    async with aiohttp.ClientSession() as browser, browser.get(url) as page:
        assert page.status == 200
    out, err = await process.communicate()
    assert (process.returncode, b"signed in" in out) == (0, True), err


async def test_a_login_is_stored_encrypted_and_refreshed_once_by_many_processes(home, upstream):
    async with AuthorizationServer(upstream) as server:
        config = home.write_config({"work": {"url": server.url, "primary": True}})
        proxies = [await home.serve("--config", config) for _ in range(3)]
        token = await home.token()
        refused = await proxies[0].bare_client(token).request("initialize", {"protocolVersion": "2025-11-25"})
        assert (refused.status, "mcp-audit-proxy login" in proxies[0].log.read_text()) == (502, True)
        await login(home, "work", "--config", config)
        clients = [await proxy.client(token=token) for proxy in proxies]
        for _ in range(2):
            server.live.clear()
            answers = await asyncio.gather(*(client.call("echo") for client in clients * 3))
            assert {answer.text for answer in answers} == {"done"}
        assert server.grants == ["authorization_code", "refresh_token", "refresh_token"]
        assert len(upstream.received()) == 18
        everything = home.bytes_on_disk() + b"".join(proxy.log.read_bytes() for proxy in proxies)
        assert not any(secret.encode() in everything for secret in server.issued)
        assert (len(home.leaves("login")), (await home.verify())["status"]) == (1, "intact")
        home.sql("UPDATE credentials SET id = id || 'x'")
        await home.verify(status=1)


async def test_wrap_says_how_to_sign_in_and_then_renews_a_token_before_it_expires(home, upstream):
    async with AuthorizationServer(upstream, lifetime=4) as server:
        pipe = Pipe(await home.spawn("wrap", server.url))
        assert f"mcp-audit-proxy login {server.url}" in (await pipe.initialize())["error"]["message"]
        await login(home, server.url)
        await pipe.initialize()
        await asyncio.sleep(4)
        assert await pipe.text("echo") == "done"
        assert upstream.received()[0].headers["Authorization"] == f"Bearer {server.issued[-2]}"
        assert server.grants[-1] == "refresh_token"


@pytest.mark.parametrize("secret", ["s3cret", "wrong"])
async def test_client_credentials(home, upstream, secret):
    async with AuthorizationServer(upstream) as server:
        oauth = {
            "grant": "client_credentials",
            "issuer": server.issuer,
            "client_id": "robot",
            "client_secret": "${SECRET}",
        }
        proxy = await home.serve_config({"api": {"url": server.url, "oauth": oauth}}, env={"SECRET": secret})
        client = await proxy.client(path="/mcp/api", modern=True)
        answers = [await client.call("echo") for _ in range(3)]
        if secret == "wrong":
            assert {answer.status for answer in answers} == {502}
            assert server.issuer.encode() not in answers[0].body
        else:
            assert ({answer.text for answer in answers}, server.grants) == ({"done"}, ["client_credentials"])


async def test_each_upstream_gets_its_own_static_header_and_no_others(home, upstream):
    servers = {
        name: {"url": f"{upstream.url}/{name}", "headers": {"Authorization": "Bearer ${KEY}" + name}} for name in "ab"
    }
    client = await (await home.serve_config(servers, env={"KEY": "key-"})).client()
    await client.tools()
    sent = {(seen.request.path, seen.headers["Authorization"]) for seen in upstream.seen}
    assert sent == {("/mcp/a", "Bearer key-a"), ("/mcp/b", "Bearer key-b")}


async def test_a_private_authority_and_a_client_certificate_towards_an_upstream(home, tmp_path):
    authority = issue(tmp_path / "ca.pem")
    for name in ("server", "client"):
        issue(tmp_path / f"{name}.pem", authority)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    context.load_cert_chain(tmp_path / "server.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    upstream = await HttpServer().start(ssl=context)
    url = {"url": upstream.url.replace("http", "https")}
    servers = {"untrusted": url, "anonymous": url | {"ca_file": "ca.pem"}}
    servers["both"] = servers["anonymous"] | {"client_cert": "client.pem"}
    client = await (await home.serve_config(servers)).client()
    assert [name for name in await client.tools() if "__" in name] == ["both__echo"]
    assert (await client.call("both__echo")).text == "done"
    await upstream.close()


async def test_https_proxy_is_asked_for_a_tunnel_and_a_refusal_means_that_nothing_ran(home, upstream):
    egress = {"HTTPS_PROXY": upstream.url.removesuffix("/mcp"), "https_proxy": upstream.url.removesuffix("/mcp")}
    proxy = await home.serve("https://tools.invalid/mcp", env=egress | {"NO_PROXY": "", "no_proxy": ""})
    asked = []

    async def refuse(request):
        asked.append(request.raw_path)
        return web.Response(status=403)

    upstream._server.request_handler = refuse
    answer = await (await proxy.client(modern=True)).call("echo")
    assert (answer.status, set(asked)) == (502, {"tools.invalid:443"})


async def test_a_tunnel_carries_calls_and_the_certificate_behind_it_is_checked(home, tmp_path):
    issue(tmp_path / "server.pem", issue(tmp_path / "ca.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "server.pem")
    upstream, asked = await HttpServer().start(ssl=context), []

    async def copy(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def tunnel(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", upstream.port)
        writer.write(b"HTTP/1.0 200 Connection established\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with closing(await asyncio.start_server(tunnel, "127.0.0.1", 0)) as server:
        egress = f"http://us%40er:word@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        env = {"HTTPS_PROXY": egress, "https_proxy": egress, "NO_PROXY": "", "no_proxy": ""}
        servers = {name: {"url": f"https://a:b@{name}.invalid/mcp", "ca_file": "ca.pem"} for name in ("tools", "other")}
        client = await (await home.serve_config(servers, env=env)).client()
        assert [name for name in await client.tools() if "__" in name] == ["tools__echo"]
        assert (await client.call("tools__echo", text="x" * 1_000_000)).text == "done"
    assert all(b"Proxy-Authorization: Basic " + b64encode(b"us@er:word") in head for head in asked)
    [seen] = upstream.received()
    assert (seen.headers["Host"], seen.headers["Authorization"]) == ("tools.invalid", "Basic YTpi")
    assert "Proxy-Authorization" not in seen.headers
    await upstream.close()


async def test_the_listener_speaks_tls_and_takes_a_new_certificate_on_sighup(home, tmp_path):
    certificate, old, new = tmp_path / "proxy.pem", tmp_path / "old.pem", tmp_path / "new.pem"
    issue(certificate, issue(old))
    proxy = await home.serve("--tls-cert", certificate)
    env = {"MCP_AUDIT_TOKEN": await home.token(), "MCP_AUDIT_URL": proxy.url}
    assert proxy.url.startswith("https://")
    assert "store_memory" in (await home.run("tools", "--ca-file", old, env=env)).out
    issue(certificate, issue(new))
    proxy.process.send_signal(signal.SIGHUP)
    await eventually(lambda: home.leaves("reload"))
    for authority, key in ((old, "error"), (new, "result")):
        assert key in await Pipe(await home.spawn("connect", "--ca-file", authority, proxy.url, env=env)).initialize()
    assert "cannot load" in (await home.run("serve", "--tls-cert", tmp_path / "missing.pem", status=1)).err
