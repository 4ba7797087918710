"""JWTs, opaque tokens and GitHub's tokens."""

import asyncio
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.client import next_frame
from tests.support.home import STDIO_SERVER, eventually
from tests.support.issuer import GitHub, Issuer

INTROSPECTING = 'client_id = "proxy"\nclient_secret = "secret"\nrecheck_seconds = 1\n'


async def knock(proxy, token):
    return await proxy.bare_client(token, modern=True).call("search_memories", query="x")


async def status(proxy, token):
    return (await knock(proxy, token)).status


async def becomes(proxy, token, wanted):
    async def check():
        return await status(proxy, token) == wanted

    return await eventually(check)


@pytest.fixture
async def github():
    accounts = {
        "ghp_octo": ("Octo", 1, None),
        "gho_member": ("mona", 2, "active"),
        "ghp_invited": ("eve", 3, "pending"),
    }
    server = await GitHub(accounts).start()
    server.toml = f'[github]\napi_url = "{server.url[:-4]}"\nusers = ["OCTO"]\norganizations = ["acme"]\n'
    yield server
    await server.close()


async def test_only_a_sound_jwt_opens_anything(home, issuer):
    proxy = await home.serve_toml(issuer.toml())
    stranger = ec.generate_private_key(ec.SECP256R1())
    bad = {
        "expired": issuer.token(exp=time.time() - 1),
        "endless": issuer.token(exp=None),
        "early": issuer.token(nbf=time.time() + 3600),
        "wrong audience": issuer.token(aud="https://other.example.com"),
        "wrong issuer": issuer.token(iss="https://other.example.com"),
        "nameless": issuer.token(sub=None),
        "too long a name": issuer.token(sub="x" * 300),
        "unsigned": jwt.encode(issuer.claims(), None, "none"),
        "shared secret": jwt.encode(issuer.claims(), "s" * 32, "HS256", {"kid": "rsa"}),
        "another key": jwt.encode(issuer.claims(), stranger, "ES256", {"kid": "ec"}),
        "another kind of key": jwt.encode(issuer.claims(), stranger, "ES256", {"kid": "rsa"}),
        "an ID token": issuer.token(token_use="id"),
        "a refresh token": issuer.token(typ="Refresh"),
        "a logout token": jwt.encode(issuer.claims(), issuer.keys["ec"], "ES256", {"kid": "ec", "typ": "logout+jwt"}),
        "opaque": "abc",
        "garbled": "eyJx.y.z",
    }
    assert {why: await status(proxy, token) for why, token in bad.items()} == dict.fromkeys(bad, 401)
    assert [await status(proxy, token := issuer.token(kid)) for kid in issuer.keys] == [200, 200]
    assert {(call["namespace"], call["principal"]) for call in await home.calls()} == {("oidc:ada", "ada")}
    assert (issuer.seen.count("/keys"), token.encode() in home.bytes_on_disk()) == (1, False)
    await home.verify()


async def test_any_of_several_audiences_will_do(home, issuer):
    proxy = await home.serve_toml(f'[oidc]\nissuer = "{issuer.name}"\naudience = ["one", "two"]')
    assert [await status(proxy, issuer.token(aud=one)) for one in ("one", "two", "on")] == [200, 200, 401]


async def test_keys_rotate_and_an_unreachable_issuer_lets_no_stranger_in(home, issuer):
    proxy = await home.serve_toml(issuer.toml("recheck_seconds = 1"))
    old = issuer.token()
    assert await status(proxy, old) == 200
    issuer.keys = {"next": ec.generate_private_key(ec.SECP256R1())}
    await becomes(proxy, new := issuer.token("next"), 200)
    await becomes(proxy, old, 401)
    await issuer.close()
    issuer.keys["unseen"] = ec.generate_private_key(ec.SECP256R1())
    await becomes(proxy, issuer.token("unseen"), 503)
    assert await status(proxy, new) == 200


async def test_a_session_and_its_call_survive_a_refresh(home, issuer):
    proxy = await home.serve_toml(issuer.toml(), "--", *STDIO_SERVER)
    client = await proxy.client(token=issuer.token(exp=time.time() + 3))
    pid = json.loads((await client.call("about")).text)["pid"]
    assert (await client.call("echo", text="late", seconds=3.5)).text == "late"
    assert (await client.call("about")).status == 401
    client.headers["Authorization"] = f"Bearer {issuer.token('ec')}"
    assert json.loads((await client.call("about")).text)["pid"] == pid


async def test_claims_give_the_namespace_and_scopes_and_challenges_say_what_to_ask_for(home, issuer):
    more = 'namespace_claim = "org.id"\nscopes_claim = "scope"\nscope_prefix = "mcp:"'
    proxy = await home.serve_toml(issuer.toml(more), "--", *STDIO_SERVER)
    challenge = (await knock(proxy, None)).headers["WWW-Authenticate"]
    url = f"{proxy.base}/.well-known/oauth-protected-resource/mcp"
    assert challenge == f'Bearer realm="mcp-audit-proxy", scope="mcp:call mcp:memory", resource_metadata="{url}"'
    metadata = (await proxy.bare_client(None, url.removeprefix(proxy.base)).send(method="GET")).frames[0]
    assert (metadata["resource"], metadata["authorization_servers"]) == (proxy.url, [issuer.name])
    assert 'error="invalid_token"' in (await knock(proxy, "x")).headers["WWW-Authenticate"]
    lacking = await knock(proxy, token := issuer.token(org={"id": 7}, scope="mcp:call memory"))
    assert lacking.status == 403
    assert 'error="insufficient_scope", scope="mcp:call mcp:memory"' in lacking.headers["WWW-Authenticate"]
    await (await proxy.client(token=token)).call("echo")
    assert [(call["namespace"], call["outcome"]) for call in await home.calls()] == [
        ("oidc:7", "denied"),
        ("oidc:7", "ok"),
    ]


async def test_an_opaque_token_is_introspected_and_its_withdrawal_cuts_its_stream(home, issuer):
    issuer.opaque = {
        "good": issuer.claims(token_type="Bearer"),
        "refresh": issuer.claims(token_type="refresh_token"),
        "theirs": issuer.claims(aud=["another"]),
        "old": issuer.claims(exp=1),
    }
    proxy = await home.serve_toml(issuer.toml(INTROSPECTING), "--", *STDIO_SERVER)
    assert [await status(proxy, token) for token in (*issuer.opaque, "unknown")] == [200, 401, 401, 401, 401]
    async with (await proxy.client(token="good")).listen() as stream:
        del issuer.opaque["good"]
        [ended] = await asyncio.wait_for(asyncio.gather(next_frame(stream), return_exceptions=True), 10)
    assert not isinstance(ended, dict)
    issuer.trouble = {"status": 429, "headers": {"Retry-After": "30"}}
    issuer.seen.clear()
    answers = [await knock(proxy, token) for token in ("new", "newer")]
    assert [(one.status, 25 < int(one.headers["Retry-After"]) <= 30) for one in answers] == [(503, True)] * 2
    assert (await status(proxy, await home.token() + "x"), issuer.seen) == (401, ["/introspect"])


async def test_github_admits_listed_users_and_members_alone(home, github, issuer):
    proxy = await home.serve_toml(github.toml + issuer.toml(INTROSPECTING))
    assert [await status(proxy, token) for token in (*github.accounts, "ghp_bad")] == [200, 200, 401, 401]
    assert [call["namespace"] for call in await home.calls()] == ["github:octo", "github:mona"]
    assert issuer.seen == []
    assert (await status(proxy, "opaque"), "opaque" in github.seen) == (401, False)
    github.accounts["ghp_successor"] = ("octo", 99, None)
    assert await status(proxy, "ghp_successor") == 401
    github.spent = True
    limited = await knock(proxy, "ghp_other")
    assert (limited.status, int(limited.headers["Retry-After"]) > 100, await status(proxy, "ghp_octo")) == (
        503,
        True,
        200,
    )


async def test_a_namespace_stays_with_its_first_issuer_unless_the_operator_says(home, issuer):
    second = await Issuer().start()
    for one, more, expected in (
        (issuer, "", 200),
        (second, "", 401),
        (second, f'former_issuers = ["{issuer.name}"]', 200),
    ):
        proxy = await home.serve_toml(one.toml(more))
        assert await status(proxy, one.token()) == expected
        await proxy.stop()
    await second.close()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[oidc]\nissuer = "https://a"', '"audience"'),
        ('[oidc]\nissuer = "http://a.example"\naudience = "x"', "https://"),
        ('[oidc]\nissuer = "https://a"\naudience = "x"\nalgorithms = ["HS256"]', "public-key"),
        ('[[policy]]\nnamespace = ""\ndeny = ["x"]', "empty name"),
        ('[[policy]]\nnamespace = "github:Octo"\ndeny = ["x"]', "lower case"),
        ("[github]", '"users" or "organizations"'),
        ('[[limits]]\nrate = "often"', "10/s"),
        ('[[policy]]\nupstream = "memroy"\ndeny = ["x"]', "memory"),
        ('[upstreams.a]\nurl = "https://a"\nprimary = true\nforward_token = true', "never forwarded"),
    ],
)
async def test_unsafe_or_idle_settings_stop_start_up(home, text, cause):
    assert cause in (await home.run("serve", "--port", "0", "--config", home.write_toml(text), status=1)).err


async def test_a_slow_issuer_neither_refuses_nor_stalls_known_callers(home, issuer):
    proxy = await home.serve_toml(issuer.toml("recheck_seconds = 1"))
    tokens = [issuer.token("ec", jti=str(number)) for number in range(80)]
    for token in tokens:
        assert await status(proxy, token) == 200
    issuer.answering.clear()
    await asyncio.sleep(1.1)
    assert await asyncio.wait_for(asyncio.gather(*(status(proxy, token) for token in tokens)), 4) == [200] * 80


async def test_expiry_lets_a_call_on_an_sse_stream_finish(home, issuer):
    proxy = await home.serve_toml(issuer.toml(), "--", *STDIO_SERVER)
    client = proxy.bare_client(issuer.token(exp=time.time() + 3), "/sse")
    async with client.listen() as stream:
        client.url += (await stream.content.readuntil(b"\n\n")).split()[-1].decode()
        await client.request("initialize", {"protocolVersion": "2024-11-05", "capabilities": {}})
        await client.call("echo", text="whole", seconds=5)
        await next_frame(stream)
        assert (await next_frame(stream))["result"]["content"][0]["text"] == "whole"
