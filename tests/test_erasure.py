"""After an erasure nothing of it is left, everything else is, and the log verifies."""

import asyncio
import json
import re
from base64 import b64decode
from contextlib import closing

import apsw
import pytest

from tests.support.home import Home, eventually
from tests.support.http_server import text_result
from tests.support.sample import copy_database

pytestmark = pytest.mark.databases("sqlite", "postgres")
on_sqlite = pytest.mark.databases("sqlite")

MARKER = "Zoë Quixley"


async def readable(home):
    """All that an export with payloads gives away."""
    lines = (await home.run("export", "--payloads")).objects()
    text = b"".join(b64decode(line.get("payload", "")) + line.get("leaf", "").encode() for line in lines)
    # A key in base64 can spell a short name by chance.
    return re.sub(r"\+[0-9a-f]{8}\+[\w+/]{44}", "", json.dumps(lines[0]) + text.decode()).lower()


def ciphertexts(home):
    tables = ("records", "memories", "memory_facts", "memory_vectors", "namespaces", "tokens")
    found = {bytes(sealed) for table in tables for (sealed,) in home.sql(f"SELECT sealed FROM {table}")}
    return {
        one for one in found | {bytes(terms) for (terms,) in home.sql("SELECT terms FROM memories")} if len(one) > 24
    }


def pieces_left(home, gone):
    files = b"".join(file.read_bytes() for file in home.path.rglob("*") if file.is_file())
    return sum(one[start : start + 16] in files for one in gone for start in range(8, len(one) - 16, 1000))


async def erase(home, *options, status=0):
    ran = await home.run("erase", *options, "--yes", "--json", status=status)
    return ran if status else ran.objects()[0]


@pytest.fixture
async def world(home):
    proxy = await home.serve_stdio()
    acme, other = await proxy.client("acme"), await proxy.client("other")
    await acme.tools()
    await acme.call("echo", text="unrelated call")
    await acme.call("store_memory", text="unrelated memory")
    stored = await acme.call("store_memory", text=f"{MARKER} lives in Ghent " + "filler " * 2000)
    source = stored.result["structuredContent"]["data"]["memory_id"]
    await acme.call("store_memory", text="derived: she likes waffles", derived_from=[source])
    await acme.call("search_memories", query="waffles")
    await other.call("echo", text="another tenant")
    return proxy, acme, other, stored.call_id


@pytest.mark.parametrize("by", ["--subject", "--contains", "--call", "namespace"])
async def test_each_kind_of_erasure_leaves_nothing_and_spares_the_rest(home, world, by, tmp_path):
    _, acme, other, call_id = world
    if by != "--call":
        await acme.call("echo", text=json.dumps({"inner": json.dumps({"to": MARKER.upper()})}))
        await acme.call("remember_fact", subject=MARKER, predicate="role", value="falconer")
        deleted = (await acme.data("store_memory", text=f"{MARKER} again"))["memory_id"]
        await acme.call("delete_memory", memory_id=deleted)
    options = ["--namespace", "acme", *{"--call": [by, call_id], "namespace": []}.get(by, [by, "zoë quixley"])]
    before, size = ciphertexts(home), len(home.leaves())
    [planned] = (await home.run("erase", *options, "--dry-run", "--json")).objects()[0]["namespaces"]
    assert (ciphertexts(home), len(home.leaves())) == (before, size)

    done = await erase(home, *options, "--reason", "ticket 7")
    assert done["payloads"] >= planned["payloads"] > 0
    assert not pieces_left(home, before - ciphertexts(home))
    left = await readable(home)
    assert not [word for word in ("quixley", "ghent", "waffles", "falconer") if word in left]
    assert "another tenant" in left
    assert (await home.verify())["erased"] >= done["payloads"]
    assert (await other.call("echo", text="still here")).text == "still here"
    if by == "namespace":
        assert "acme" not in left
        assert (await acme.call("echo")).status == 401
        assert [token["namespace"] for token in (await home.run("token", "list", "--json")).objects()] == ["other"]
    else:
        assert "unrelated call" in left
        assert (await acme.data("search_memories", query="Ghent waffles falconer"))["results"] == []
        assert [one["text"] for one in (await acme.data("inspect_memories"))["memories"]] == ["unrelated memory"]

    auditor, key = Home(tmp_path / "auditor"), (await home.run("key", "show")).out
    [attested] = (await auditor.verify(done["certificate"], "--key", key))["attestations"]
    assert (attested["payloads"], attested["purged"]) == (done["payloads"], not home.database_url)
    for selection in ([], ["--namespace", "other"], ["--until", "1s"]):
        await home.run("export", "--payloads", *selection, "-o", tmp_path / "export")
        await auditor.verify(tmp_path / "export", "--key", key)


async def test_an_erased_namespace_can_begin_again_and_takes_its_users_with_it(home):
    proxy, token = await home.serve_stdio(), await home.token("shop", "--delegate")
    user, stranger = await proxy.client(path="/mcp?user=bob", token=token), await proxy.client("shop/independent")
    await user.call("store_memory", text="bob's secret")
    await erase(home, "--namespace", "shop/bob")
    await asyncio.sleep(0.5)
    user = await proxy.client(path="/mcp?user=bob", token=token)
    assert (await user.data("inspect_memories"))["memories"] == []
    done = await erase(home, "--namespace", "shop")
    assert [one["namespace"] for one in done["namespaces"]] == ["shop", "shop/bob"]
    assert (await stranger.call("echo", text="hi")).text == "hi"
    assert (await (await proxy.client("shop")).call("echo", text="new")).text == "new"
    await home.verify()


async def test_whoever_has_an_erased_name_next_gets_a_server_of_their_own(home):
    proxy = await home.serve_stdio()
    await (await proxy.client()).call("echo", text="old secret")
    [old] = proxy.children()
    await erase(home, "--namespace", "alice")
    assert "old secret" not in (await (await proxy.client()).call("history")).text
    await eventually(lambda: old not in proxy.children())


async def test_other_peoples_facts_stay_and_no_older_value_comes_back(home, tmp_path):
    client = await (await home.serve_stdio()).client()
    written = {"a role": ["Ann", "Zoe", "Dan"], "b role": ["Ann", "Zoe"], "c uses_technology": ["Bob", "Zoe", "Carl"]}
    for (subject, predicate), value in ((key.split(), one) for key, values in written.items() for one in values):
        await client.call("remember_fact", subject=subject, predicate=predicate, value=value)
    await client.call("store_memory", text="deploy on friday", metadata={"zoe_retries": 3})
    await client.call("echo", text="https://example.com/?who=%5Aoe")
    await erase(home, "--namespace", "alice", "--subject", "zoe")
    held = (await client.data("recall_facts"))["facts"]
    assert [one["value"] for one in held] == ["Dan", "Bob", "Carl"]
    left = await readable(home)
    assert ("friday" in left, re.findall(".{0,200}(?:%5aoe|zoe(?!_)).{0,80}", left)) == (True, [])
    await home.run("export", "--payloads", "-o", tmp_path / "export")
    replayed = await home.run(
        "memory", "replay", tmp_path / "export", "--json", "--key", (await home.run("key", "show")).out
    )
    assert [one["id"] for one in replayed.objects()] == [one["id"] for one in held]
    await home.verify()


async def test_a_subject_who_is_the_caller_loses_their_calls(home):
    proxy = await home.serve_stdio()
    for name in ("zoe@example.com", "not-zoe@example.com"):
        await (await proxy.client(token=await home.token("org", "--name", name))).call("echo")
    await erase(home, "--namespace", "org", "--subject", "Zoe@example.com")
    assert [call["erased"] for call in await home.calls()] == [True, False]


@pytest.mark.parametrize("fetched", ["before", "after"])
async def test_a_tasks_result_goes_with_its_call(home, upstream, fetched):
    @upstream.on("tools/call")
    async def _(seen):
        return seen.reply({"task": {"taskId": "t1", "status": "working"}})

    @upstream.on("tasks/result")
    async def _(seen):
        return seen.reply(text_result("a dossier"))

    client = await (await home.serve(upstream.url)).client()
    call_id = (await client.request("tools/call", {"name": "research", "task": {}})).call_id
    for step in ("before", "after"):
        if step == fetched:
            assert (await client.request("tasks/result", {"taskId": "t1"})).text == "a dossier"
        if step == "before":
            await erase(home, "--namespace", "alice", "--call", call_id)
    assert "dossier" not in await readable(home)
    await home.verify()


async def test_the_late_result_of_an_erased_call_is_stored_without_a_payload(home):
    client = await (await home.serve_stdio()).client()
    calling = asyncio.create_task(client.call("echo", text=MARKER, seconds=4))
    await eventually(lambda: home.leaves("request"))
    await erase(home, "--all-namespaces", "--contains", MARKER)
    assert not calling.done()
    assert (await calling).text == MARKER
    assert home.leaves("result")[0]["erased"] == home.leaves("erasure")[0]["index"]
    assert "quixley" not in await readable(home)
    assert (await home.verify())["erased"] == 2


@pytest.mark.parametrize("forgery", ["no payload", "another's tombstone", "put back"])
async def test_a_payload_that_no_erasure_accounts_for_is_tampering(home, world, forgery):
    proxy, _, _, call_id = world
    erased = next(leaf["index"] for leaf in home.leaves("request") if leaf["call"] == call_id)
    [(sealed,)] = home.sql("SELECT sealed FROM records WHERE idx = ?", erased)
    await erase(home, "--namespace", "acme", "--call", call_id)
    await proxy.stop()
    [(tombstone,)] = home.sql("SELECT sealed FROM records WHERE idx = ?", erased)
    spared = home.leaves("request")[0]["index"]
    value, idx = {"no payload": (None, spared), "put back": (sealed, erased)}.get(forgery, (tombstone, spared))
    home.sql("UPDATE records SET sealed = ? WHERE idx = ?", value, idx)
    assert (await home.verify(status=1))["index"] == idx


async def test_a_hold_blocks_erasure_and_retention_until_it_is_released(home, world):
    hold = (await home.run("hold", "place", "--namespace", "acme", "--reason", "case 9")).out.strip()
    assert (await home.run("hold", "list", "--json")).objects()[0]["reason"] == "case 9"
    for options in (["--namespace", "acme"], ["--all-namespaces", "--contains", "an"]):
        assert hold in (await erase(home, *options, status=1)).err
    ran = await home.run("retention", "--days", "0.000001", "--yes", "--json")
    assert "six months" in ran.err
    assert (ran.objects()[0]["payloads"], ran.objects()[0]["held"]) == (2, 10)
    await home.run("hold", "release", hold)
    [done] = (await home.run("retention", "--days", "0.000001", "--yes", "--json")).objects()
    assert (done["payloads"], done["held"]) == (10, 0)
    left = await readable(home)
    assert ("unrelated call" in left, "unrelated memory" in left) == (False, True)
    key = (await home.run("key", "show")).out
    assert "Retention" in (await home.run("verify", done["certificate"], "--key", key)).out
    assert len(await home.calls()) == 6
    await home.verify()


async def test_a_proxy_applies_retention_by_itself_and_only_to_what_is_old(home, world):
    assert (await home.run("retention", "--days", "200", "--dry-run", "--json")).objects()[0]["payloads"] == 0
    await asyncio.sleep(0.1)
    await home.serve_stdio(env={"MCP_AUDIT_RETENTION_DAYS": "0.000001"})
    assert (await eventually(lambda: home.leaves("attestation")))[0]["payloads"] == 12


async def test_nothing_is_erased_unasked_or_with_its_name_in_the_reason(home, world):
    options = ("erase", "--namespace", "acme", "--subject", MARKER)
    await home.run(*options, stdin=b"n\n", status=1)
    assert "kept for ever" in (await home.run(*options, "--yes", "--reason", f"{MARKER} asked", status=1)).err
    for wrong in ([], ["--namespace", "acme", "--all-namespaces"], [*options[1:], "--contains", "x"]):
        await home.run("erase", *wrong, "--yes", status=2)
    for wrong in (["--namespace", "acme", "--contains", " "], ["--namespace", "other", "--call", world[3]]):
        await erase(home, *wrong, status=1)
    assert (await erase(home, "--namespace", "acme", "--subject", "Quix"))["payloads"] == 0
    assert not home.leaves("erasure")


@on_sqlite
async def test_success_waits_for_the_bytes_to_leave_the_journal(home, world):
    before = ciphertexts(home)
    with closing(apsw.Connection(str(home.path / "audit.db"))) as reader:
        reader.execute("BEGIN; SELECT count(*) FROM records").fetchall()
        assert "-wal" in (await erase(home, "--namespace", "acme", status=1)).err
    [unfinished] = (await home.run("erasures", "--json")).objects()
    assert unfinished["by"] is None
    assert (await home.run("certificate", unfinished["id"])).objects()
    assert not pieces_left(home, before - ciphertexts(home))


@on_sqlite
async def test_no_piece_is_left_of_rows_that_moved_between_pages(home):
    proxy = await home.serve_stdio()
    clients = [await proxy.client(name) for name in ("gone", "stays")]
    for size in (5, 50, 300, 3000):
        await asyncio.gather(*(clients[n % 2].call("store_memory", text=f"w{n} x" * (size + n)) for n in range(100)))
        await asyncio.gather(*(one.call("search_memories", query=f"w{n}") for n in range(20) for one in clients))
    before = ciphertexts(home)
    await erase(home, "--namespace", "gone")
    assert not pieces_left(home, before - ciphertexts(home))


async def test_recover_erases_again_what_a_restore_brought_back(home, world):
    proxy, acme, *_ = world
    await proxy.stop()
    hold = (await home.run("hold", "place", "--namespace", "other", "--reason", "case")).out.strip()
    (backup := Home(home.path.with_name("backup"), home.database_url)).path.mkdir()
    copy_database(home, backup)
    await home.run("hold", "release", hold)
    await home.run("retention", "--days", "0.000001", "--yes")
    await erase(home, "--namespace", "acme", "--subject", MARKER)
    await erase(home, "--namespace", "other")
    copy_database(backup, home)
    await home.run("recover", "--yes")
    left = await readable(home)
    assert [word in left for word in ("quixley", "another tenant", "unrelated memory")] == [False, False, True]
    assert not (await home.run("hold", "list", "--json")).out
    acme = await (await home.serve_stdio()).client(token=acme.token)
    assert len((await acme.data("inspect_memories"))["memories"]) == 1
    assert (await home.verify())["status"] == "recovered"


async def test_a_rectified_memory_says_who_and_why(home, world):
    acme = world[1]
    [old] = (await acme.data("search_memories", query="unrelated"))["results"]
    await home.run("memory", "rectify", old["id"], "corrected memory", "--namespace", "acme", "--reason", "ticket 3")
    assert [one["text"] for one in (await acme.data("search_memories", query="unrelated corrected"))["results"]] == [
        "corrected memory"
    ]
    assert home.leaves("memory.rectify")[0]["replaces"] == old["id"]
    assert "ticket 3" in await readable(home)
    await home.verify()
