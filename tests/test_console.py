"""The console over plain HTTP: who is let in, what they are shown, and what is recorded."""

import asyncio
import html
import json
import re
from collections import Counter

import pytest
from aiohttp import web

from benchmarks.filling import fill
from mcp_audit_proxy import app
from mcp_audit_proxy.evidence.overview import PERIODS, overview
from mcp_audit_proxy.times import parse_time

PAGES = ["", "calls", "calls?contains=secret", "memory", "memory?query=secret", "tools", "tokens"]


async def get(proxy, token, page, headers=None, body=None, method="GET"):
    return await proxy.bare_client(token, f"/ui/{page}").send(body, headers, method)


def call_ids(answer):
    return re.findall(r'id="call-(\w+)"', answer.body.decode())


@pytest.mark.databases("sqlite", "postgres")
async def test_every_page_needs_a_token_and_shows_a_tenant_only_its_own(home):
    proxy = await home.serve_stdio()
    auditor, admin = await home.token("alice", "--scope", "audit"), await home.token("ops", "--scope", "admin")
    calls = {}
    for name in ("alice", "bobby"):
        client = await proxy.client(name, "/mcp?session=run")
        await client.call("add_tool", name=f"tool_of_{name}")
        await client.tools()
        await client.call("store_memory", text=f"a secret of {name}")
        await client.call("remember_fact", subject="user", predicate="name", value=name)
        calls[name] = (await client.call("echo", text=f"a secret of {name}")).call_id
    own = [
        *PAGES,
        "memory/fact?subject=user&predicate=name",
        f"calls/{calls['alice']}/session",
        f"calls/{calls['alice']}",
    ]
    narrowed = await home.token("alice", "--scope", "audit", "--tools", "get_cost_summary")

    for page in [*own, f"calls/{calls['alice']}/receipt", "no-such-page"]:
        for token, status in ((None, 401), ("mcpa_wrong", 401), (client.token, 403), (narrowed, 403)):
            answer = await get(proxy, token, page)
            assert (answer.status, b"alice" in answer.body) == (status, False), page
    for page in own:
        answer = await get(proxy, auditor, page)
        assert (answer.status, b"bobby" in answer.body, b"Public key" in answer.body) == (200, False, False), page
        assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
    for page in own[:-2]:
        about_bobby = f"{page}{'&' if '?' in page else '?'}namespace=bobby"
        assert (await get(proxy, auditor, about_bobby)).status == 403, page
        answer = await get(proxy, admin, about_bobby)
        assert (answer.status, b"bobby" in answer.body, b"of alice" in answer.body) == (200, True, False), page
    for page in ("", "/receipt", "/session", "0"):
        assert (await get(proxy, auditor, f"calls/{calls['bobby']}{page}")).status == 404
    assert (await get(proxy, auditor, f"calls/{calls['alice']}/reveal", method="POST")).status == 403

    read = [(leaf["what"], leaf.get("of")) for leaf in home.leaves("read")]
    assert read[:3] == [("definitions", None), ("session", calls["alice"]), ("call", calls["alice"])]
    assert (len(home.leaves("search")), len(home.leaves("memory.read")), home.leaves("reveal")) == (2, 6, [])
    await home.run("erase", "--namespace", "bobby", "--yes")
    await asyncio.sleep(1)
    for page in (*PAGES, f"calls/{calls['bobby']}"):
        answer = await get(proxy, admin, page)
        assert (answer.status, re.findall(".*bobby.*", answer.body.decode())) == (200, []), page
    assert (await home.verify())["status"] == "intact"


async def test_credentials_are_masked_on_every_page_and_odd_frames_break_none(home):
    proxy, auditor = await home.serve_stdio(), await home.token("n8n", "--scope", "audit", "--delegate")
    path = "/mcp?user=ada&session=sk-looks-like-a-key-0123456789"
    client = await proxy.client(token=await home.token("n8n", "--delegate"), path=path)
    await client.call("echo", text='DB_PASSWORD="hunter2 hunter2"')
    await client.call("store_memory", text='its password="hunter2"')
    await client.call("search_memories", query="password")
    for value in ('"hunter2" \\', "hunter2 é"):
        await client.call("remember_fact", subject="db", predicate="root_password", value=value)
    await client.call("recall_facts", subject="db")
    await client.call("fact_history", subject="db", predicate="root_password")
    await client.send(b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":%b}' % (b"[" * 300 + b"]" * 300))
    deep = await client.call("echo", nested=json.loads("[" * 150 + "1," * 30_000 + "1" + "]" * 150))
    cut = await client.call("echo", secret="hunter2" * 1000, padding="x" * 120_000)
    for page in (
        "memory?namespace=n8n/ada",
        f"calls/{cut.call_id}/session",
        *(f"calls/{c['call_id']}" for c in await home.calls()),
    ):
        answer = await get(proxy, auditor, page)
        assert (answer.status, re.findall(".*hunter2.*", answer.body.decode())) == (200, []), page
    assert b"This is its start" in answer.body and len((await get(proxy, auditor, f"calls/{deep.call_id}")).body) < 1e6
    await home.run("erase", "--namespace", "n8n/ada", "--call", cut.call_id, "--yes")
    assert b"namespace=n8n%2Fada" in (await get(proxy, auditor, "")).body
    assert b"principal=n8n" in (await get(proxy, auditor, "?namespace=n8n/ada")).body


async def test_the_cookie_is_guarded_and_leads_only_within_the_console(home):
    proxy, admin = await home.serve(), await home.token("ops", "--scope", "admin")

    def sign_in(onward, headers=None):
        return get(proxy, None, "sign-in", headers, f"token={admin}&next={onward}".encode(), "POST")

    for onward, place in (("calls%3Ftool%3Da", "./calls?tool=a"), ("//example.com", "./"), ("../../x", "./")):
        answer = await sign_in(onward)
        assert answer.headers["Location"] == place
    cookie, *marks = answer.headers["Set-Cookie"].split("; ")
    assert admin not in cookie and marks == ["HttpOnly", "SameSite=Strict"]
    assert (await get(proxy, None, "", {"Cookie": cookie})).status == 200
    assert (await get(proxy, None, "", {"Cookie": cookie[:-8]})).status == 401
    assert (await proxy.bare_client(None).send({}, {"Cookie": cookie})).status == 401
    for foreign in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}, {"Host": "example.com"}):
        assert (await sign_in("", foreign)).status == 403
    answer = await get(proxy, admin, "", {"Origin": "http://localhost:3000"})
    assert "Access-Control-Allow-Origin" not in answer.headers


@pytest.mark.parametrize(
    "page", ["calls?since=soon", "calls?outcome=x", "calls?before=-1", "?period=2h", "memory/fact"]
)
async def test_a_bad_parameter_is_explained(home, page):
    answer = await get(await home.serve(), await home.token("ops", "--scope", "admin"), page)
    assert (answer.status, b'role="alert"' in answer.body) == (400, True)


async def test_the_admin_port_and_the_setting_move_it_and_a_passed_path_keeps_its_place(home, upstream):
    @upstream.on("GET")
    async def _(seen):
        return web.Response(text="the server's own")

    passing = await home.serve("--pass-path", "/ui*", upstream.url)
    assert (await get(passing, None, "")).body == b"the server's own"
    assert (await get(await home.serve(env={"MCP_AUDIT_CONSOLE": "false"}), None, "")).status == 404
    moved = await home.serve("--admin-port", "0")
    assert (await get(moved, None, "")).status == 404
    while "the console" not in (line := (await moved.process.stdout.readline()).decode()):
        assert line
    moved.base = line.split()[0].removesuffix("/ui")
    assert (await get(moved, None, "")).status == 401


async def test_no_payload_is_shown_while_the_visit_cannot_be_recorded(home):
    proxy, admin = await home.serve_stdio(), await home.token("ops", "--scope", "admin")
    call_id = (await (await proxy.client()).call("echo", text="private words")).call_id
    assert b"private words" in (await get(proxy, admin, f"calls/{call_id}")).body
    home.sql(f"CREATE UNIQUE INDEX in_the_way ON records (idx / 1000000) WHERE idx >= {len(home.leaves()) - 1}")
    answer = await get(proxy, admin, f"calls/{call_id}")
    assert (answer.status, b"private words" in answer.body) == (503, False)


@pytest.mark.databases("sqlite", "postgres")
async def test_pages_of_calls_and_of_matches_join_up_to_what_log_gives(home):
    await fill(home.environment, 1300, days=2)
    proxy, admin = await home.serve_stdio(), await home.token("ops", "--scope", "admin")
    client = await proxy.client("support")
    slow = asyncio.create_task(client.call("echo", text="order 00001, which is slow", seconds=1))
    await asyncio.gather(slow, *(client.call("echo", text="filler") for _ in range(600)))
    for query, options in (
        ("namespace=billing", ["--namespace", "billing"]),
        ("contains=order+00001", ["--contains", "order 00001"]),
        ("contains=order+000&namespace=sales", ["--contains", "order 000", "--namespace", "sales"]),
    ):
        found, page = [], f"calls?{query}"
        while page:
            found += call_ids(answer := await get(proxy, admin, page))
            page = html.unescape("".join(re.findall(r'rel="next" href="./([^"]*)', answer.body.decode())))
        due = sorted(await home.calls(*options), key=lambda call: -call["index"])
        assert found == [call["call_id"] for call in due] and len(found) > 30
        newest = (await home.run("log", "--json", "--limit", "7", *options)).objects()
        assert newest == due[:7][::-1]


@pytest.mark.databases("sqlite", "postgres")
async def test_the_overview_agrees_with_the_calls_and_verify_checks_its_counts(home):
    await fill(home.environment, 5000, days=10)
    calls = await home.calls()
    async with app.open_store(home.settings) as log:
        for period in PERIODS.values():
            for name in (None, "billing"):
                found = await overview(log, name and await log.namespaces.find(name), period)
                due = [
                    c for c in calls if parse_time(c["time"]) >= found.whole.since_us and name in (None, c["namespace"])
                ]
                assert found.whole.outcomes == Counter(call["outcome"] for call in due)
                assert sum(part.calls for part in found.parts) == len(due)
                for ranking, key in ((found.tools, "tool"), (found.namespaces, "namespace")):
                    counts = Counter(call[key] for call in due)
                    assert [counts[one.name] for one in ranking] == [n for _, n in counts.most_common(8)]
        times = sorted(call["duration_ms"] for call in due if call["outcome"] != "denied")
        assert found.whole.percentile_ms(50) == pytest.approx(times[len(times) // 2], rel=0.1)
    assert (await home.verify())["status"] == "intact"
    home.sql("UPDATE activity SET failures = 0 WHERE grain = 1440", file="audit.db-index")
    assert "activity" in (await home.verify(status=1))["reason"]
