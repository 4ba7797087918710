"""Moving in from stores that the other systems really wrote."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from tests.support.home import eventually
from tests.support.predecessors import run_inspeximus, szl_recall, szl_token

pytestmark = pytest.mark.databases("sqlite", "postgres")


def sql(path, script):
    with closing(sqlite3.connect(path)) as database, database:
        return [database.execute(statement).fetchall() for statement in script.split(";")][-1]


def item(text, value=None):
    keyed = {"entity": "user", "attribute": "preferred editor", "value": value} if value else {}
    return {"text": text, "type": "preference", "importance": 0.9, "confidence": 0.9, **keyed}


async def test_szl_recall(home, claude, tmp_path):
    path = tmp_path / "recall.db"
    claude.replies = [[item("Uses vim.", "vim"), item("Drinks oolong.")], [item("Uses zed now.", "zed")]]
    async with szl_recall(path, claude, "Alice Å") as old:
        token, revoked = old.token, szl_token(path, "bob")
        for count in (2, 3):
            await old.call("store_memory", text="a conversation", topic="Work", idempotency_key=str(count))
            await eventually(lambda count=count: sql(path, "SELECT count(*) FROM memories") == [(count,)])
        await asyncio.gather(*(old.call("get_memory_stats") for _ in range(20)))
    [(rows,)] = sql(
        path, "UPDATE api_tokens SET revoked = 1 WHERE namespace = 'bob'; SELECT count(*) FROM tool_call_records"
    )
    before = path.read_bytes()
    [first] = (await home.run("import", path, "--json")).objects()
    assert first["added"] == {"memories": 1, "facts' events": 2, "audit rows": rows, "tokens": 1}
    assert (first["audit"].keys(), first["skipped"], path.read_bytes()) == (
        {"linked", "fork"},
        {"revoked tokens": 1},
        before,
    )

    proxy = await home.serve_stdio()
    client = await proxy.client(token=token)
    listed = (await client.data("inspect_memories"))["memories"]
    assert {(one["text"], one["topic"]) for one in listed} == {("Drinks oolong.", "Work"), ("Uses zed now.", "Work")}
    echo = await client.data("remember_fact", subject="User", predicate="preferred editor", value="vim")
    assert (echo["code"], (await client.data("verify_audit_chain"))["status"]) == ("echo", "ok")
    [keyed] = [one["id"] for one in listed if "fact" in one]
    assert await client.data("delete_memory", memory_id=keyed) == {"deleted": keyed}
    assert (await proxy.bare_client(revoked).call("get_memory_stats")).status == 401

    await home.run("erase", "--all-namespaces", "--contains", "oolong", "--yes")
    sql(
        path,
        "UPDATE tool_call_records SET tool_name = 'x' WHERE rowid = 2; DELETE FROM tool_call_records WHERE rowid = 1",
    )
    sql(path, ";".join(f"ALTER TABLE {one} RENAME namespace TO user_id" for one in ("memories", "tool_call_records")))
    again = (await home.run("import", path)).out
    assert ("added: nothing" in again, "1 audit rows DO NOT MATCH" in again) == (True, True)
    assert (await client.data("get_memory_stats"))["total"] == 0
    await home.run("erase", "--namespace", "Alice Å", "--yes")
    [last] = (await home.run("import", path, "--json")).objects()
    assert (last["added"], "rows of a namespace that was erased here" in last["skipped"]) == ({}, True)
    assert "Alice" not in (await home.run("token", "list")).out
    await home.verify()


@pytest.mark.parametrize("form", ["sqlite", "json"])
async def test_inspeximus(home, tmp_path, form):
    script = """
m = Inspeximus("store.json")
for region in ("Frankfurt", "Ohio", "Frankfurt"):
    m.remember(f"The deploy region is {region}", key="deploy::region", object=region, tags=["ops"])
note = m.remember("Invoices go out monthly", meta={"ticket": 7}, source={"doc": "crm", "authority": 0.4}, user_id="ann")
m.remember("So billing is monthly", derived_from=[note])
m.remember("The plan is gold", key="plan", object="gold")
m.retire("plan", "cancelled")
m.forget([m.remember("forgotten")])
m.for_tenant("acme").remember("Only for acme")
m.flush()
"""
    run_inspeximus(tmp_path, script, **({"INSPEXIMUS_STORE_FORMAT": "json"} if form == "json" else {}))
    assert (tmp_path / "store.json").read_bytes().startswith(b"[" if form == "json" else b"SQLite")
    options = ("import", tmp_path / "store.json", "--namespace", "me", "--json")
    [first], [second] = (await home.run(*options)).objects(), (await home.run(*options)).objects()
    assert (first["namespaces"], first["skipped"], second["added"]) == (
        ["me", "me/tenant:acme"],
        {"writes that had been blocked": 1},
        {},
    )
    client = await (await home.serve_stdio()).client("me")
    held = {one["text"]: one for one in (await client.data("inspect_memories"))["memories"]}
    assert held.keys() == {"The deploy region is Ohio", "Invoices go out monthly", "So billing is monthly"}
    note = held["Invoices go out monthly"]
    assert (note["authority"], note["subject"], note["metadata"]["ticket"]) == (0.4, "ann", 7)
    assert held["So billing is monthly"]["derived_from"] == [note["id"]]
    history = (await client.data("fact_history", subject="deploy", predicate="region"))["history"]
    assert [one["value"] for one in history] == ["Frankfurt", "Ohio"]
    await home.verify()


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize(
    "content", [b"", b"INSP\1", b'{"text": "a line"}', b"\xff\xfe", b"SQLite format 3\0 cut short"]
)
async def test_any_other_file_gets_a_clear_error(home, tmp_path, content):
    (path := tmp_path / "other").write_bytes(content)
    assert "hint:" in (await home.run("import", path, status=1)).err
