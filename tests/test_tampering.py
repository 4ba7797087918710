"""Someone who can write to the database, and lacks the key, changes nothing unnoticed."""

import json
import shutil

import apsw
import pytest

from mcp_audit_proxy.cli.verify import verify_store
from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger import merkle
from mcp_audit_proxy.ledger.checkpoint import SigningKey
from tests.support.home import eventually

FILES = ("audit.db", "audit.db-index")


async def caught(home):
    with pytest.raises(Tampered) as found:
        await verify_store(home.path, None, (), lambda done, total: None)
    return found.value


def restore(sample, home, which="home"):
    for file in FILES:
        for suffix in ("-wal", "-shm"):
            (home.path / (file + suffix)).unlink(missing_ok=True)
        shutil.copy(sample / which / file, home.path)


def tables(home):
    """Each table that holds rows and that queries trust, with its columns and its primary key."""
    for file in FILES:
        for (table,) in home.sql("SELECT name FROM sqlite_schema WHERE type = 'table'", file=file):
            columns = home.sql(f"SELECT name, pk FROM pragma_table_info('{table}')", file=file)
            if table not in ("writers", "credentials", "indexed"):
                key = ", ".join(name for name, pk in columns if pk) or "rowid"
                yield file, table, [name for name, _ in columns], key


def changes(value):
    if isinstance(value, bytes):
        return [value[:-2] + bytes([value[-2] ^ 1]) + value[-1:], "text", None]
    return [value + 100_000, "text", None] if isinstance(value, int) else [f"{value}x", None] if value else [7]


def recompute(home, index, edit):
    """Edit a leaf and redo every later link of its chain, as a careful forger would."""
    last = {}
    for idx, text in home.sql("SELECT idx, leaf FROM records ORDER BY idx"):
        leaf = json.loads(text) | (edit if idx == index else {})
        leaf["prev"] = last.get(leaf["ns"])
        redone = json.dumps(leaf, separators=(",", ":")).encode()
        last[leaf["ns"]] = merkle.leaf_hash(redone).hex()
        if redone != text:
            home.sql("UPDATE records SET leaf = ? WHERE idx = ?", redone, idx)


async def test_an_untouched_store_is_intact_and_says_how_far_its_end_is_proven(filled):
    verdict, size = await filled.verify(), len(filled.leaves())
    assert (verdict["status"], verdict["records"], verdict["payloads"], verdict["proven"]) == ("intact", *[size] * 3)
    shutil.rmtree(filled.path / "checkpoints")
    assert "The end is unproven" in (await filled.run("verify")).out


async def test_an_edit_to_any_column_of_any_table_is_caught(sample, filled):
    tried = set()
    for file, table, columns, key in list(tables(filled)):
        for column in columns:
            query = f"SELECT {column}, {key} FROM {table} ORDER BY {column} IS NULL, {key} DESC LIMIT 1"
            [(value, *row)] = filled.sql(query, file=file)
            for changed in changes(value):
                update = f"UPDATE {table} SET {column} = ? WHERE ({key}) = ({', '.join('?' * len(row))})"
                try:
                    filled.sql(update, changed, *row, file=file)
                except (apsw.ConstraintError, apsw.MismatchError):
                    continue
                error = await caught(filled)
                if table in ("records", "entries", "calls"):
                    assert error.index == row[0], (table, column, changed, error)
                tried.add((table, column))
                restore(sample, filled)
    assert len(tried) == sum(len(columns) for _, _, columns, _ in tables(filled)) > 50


async def test_a_deleted_row_and_an_emptied_or_dropped_table_are_caught(sample, filled):
    for file, table, _, key in list(tables(filled)):
        one = f"DELETE FROM {table} WHERE ({key}) = (SELECT {key} FROM {table} ORDER BY {key} DESC LIMIT 1)"
        for statement in (one, f"DELETE FROM {table}", f"DROP TABLE {table}")[: 3 if file == "audit.db" else 2]:
            filled.sql(statement, file=file)
            assert await caught(filled), statement
            restore(sample, filled)


async def test_every_field_of_a_leaf_is_protected_and_the_record_named(sample, filled):
    leaf = filled.leaves("result")[40]
    for field, value in leaf.items():
        edited = leaf | {field: value + 1 if isinstance(value, int) else "x"}
        filled.sql("UPDATE records SET leaf = ? WHERE idx = ?", json.dumps(edited).encode(), leaf["index"])
        assert (await caught(filled)).index == leaf["index"], field
        restore(sample, filled)


@pytest.mark.parametrize(
    ("statements", "index"),
    [
        ("DELETE FROM records WHERE idx = 100", 100),
        ("DELETE FROM records WHERE idx >= 600", 600),
        ("DELETE FROM records", 0),
        ("DELETE FROM records; DELETE FROM head; DELETE FROM nodes; DELETE FROM chains; DELETE FROM namespaces", 0),
        (
            "UPDATE records SET idx = -idx WHERE idx IN (100, 101); UPDATE records SET idx = 201 + idx WHERE idx < 0",
            100,
        ),
        ("UPDATE records SET sealed = NULL WHERE idx = 100", 100),
        ("UPDATE records SET sealed = (SELECT sealed FROM records WHERE idx = 99) WHERE idx = 100", 100),
    ],
    ids=["deleted", "cut", "emptied", "wiped", "reordered", "payload removed", "payload swapped"],
)
async def test_verify_exits_1_and_names_the_record(filled, statements, index):
    filled.sql(statements)
    assert (await filled.verify(status=1))["index"] == index
    assert f"record {index}:" in (await filled.run("verify", status=1)).out


async def test_a_namespace_that_vanishes_whole_is_caught(filled):
    bob = filled.leaves("namespace")[1]
    filled.sql("DELETE FROM records WHERE CAST(leaf AS TEXT) ->> 'ns' = ?", bob["ns"])
    for table, column in (("namespaces", "id"), ("tokens", "ns"), ("chains", "ns")):
        filled.sql(f"DELETE FROM {table} WHERE {column} = ?", bob["ns"])
    assert (await filled.verify(status=1))["index"] == bob["index"]


async def test_a_planted_token_or_an_undone_revocation_is_caught(sample, filled):
    filled.sql(
        "INSERT INTO tokens SELECT 'new', 'hash', ns, 'admin', created, NULL, NULL, terms, sealed FROM tokens LIMIT 1"
    )
    assert "no record accounts for" in str(await caught(filled))
    restore(sample, filled)
    filled.sql("UPDATE tokens SET revoked = NULL")
    assert (await caught(filled)).index == filled.leaves("revocation")[0]["index"]


def recomputed_chain(sample, home):
    index = home.leaves("result")[-5]["index"]
    recompute(home, index, {"outcome": "denied"})
    return index


def signed_by_another_key(sample, home):
    index, tree = recomputed_chain(sample, home), merkle.Tree()
    for (leaf,) in home.sql("SELECT leaf FROM records ORDER BY idx"):
        tree.append(merkle.leaf_hash(leaf))
    home.sql(
        "UPDATE head SET checkpoint = ?",
        SigningKey(home.leaves()[0]["origin"], bytes(32)).sign(tree.size, tree.root()).note,
    )
    return index


def rolled_back(sample, home):
    restore(sample, home, "earlier")
    return len(home.leaves())


def appended_to(sample, home):
    home.sql("INSERT INTO records SELECT max(idx) + 1, leaf, mac, sealed FROM records")
    return len(home.leaves()) - 1


def chain_end_rewound(sample, home):
    carol = home.leaves("token")[-1]
    [(leaf,)] = home.sql("SELECT leaf FROM records WHERE idx = ?", carol["index"])
    home.sql("UPDATE chains SET last = ? WHERE ns = ?", merkle.leaf_hash(leaf), carol["ns"])
    return home.leaves("revocation")[0]["index"]


@pytest.mark.parametrize(
    "forge", [recomputed_chain, signed_by_another_key, rolled_back, appended_to, chain_end_rewound]
)
async def test_nothing_is_signed_over_a_forged_or_rolled_back_head(sample, filled, forge):
    index = forge(sample, filled)
    before = filled.sql("SELECT * FROM head"), (filled.path / "checkpoints/latest").read_bytes()
    for command in (("serve", "--port", "0"), ("token", "create", "alice")):
        assert "nothing more will be signed" in (await filled.run(*command, status=1)).err
    assert (filled.sql("SELECT * FROM head"), (filled.path / "checkpoints/latest").read_bytes()) == before
    assert (await filled.verify(status=1))["index"] == index


async def test_a_deleted_database_is_not_taken_for_a_new_one(filled):
    (filled.path / "audit.db").unlink()
    assert "is gone" in (await filled.run("serve", "--port", "0", status=1)).err
    assert (await filled.verify(status=1))["index"] == 0


async def test_a_kept_checkpoint_shows_a_rollback_of_the_whole_folder_even_after_it_has_grown_again(
    sample, filled, tmp_path
):
    await filled.token()
    kept = tmp_path / "kept"
    kept.write_bytes(b"\xef\xbb\xbf" + (await filled.run("checkpoint")).out.replace("\n", "\r\n").encode())
    assert str(kept) in (await filled.verify("--checkpoint", kept))["outside"]
    shutil.rmtree(filled.path)
    shutil.copytree(sample / "home", filled.path)
    for _ in range(3):
        assert (await filled.verify())["status"] == "intact"
        assert (await filled.verify("--checkpoint", kept, status=1))["status"] == "tampered"
        await filled.token()


@pytest.mark.parametrize("deleted", [False, True], ids=["rolled back", "deleted"])
async def test_a_running_proxy_stops_when_its_store_is_taken_from_under_it(home, upstream, deleted):
    proxy = await home.serve(upstream.url)
    client = await proxy.client()
    await client.call("echo")
    size, [(head,)] = len(home.leaves()), home.sql("SELECT checkpoint FROM head")
    await client.call("echo")
    if deleted:
        (home.path / "audit.db").unlink()
        await eventually(lambda: "deleted or replaced" in proxy.log.read_text())
    else:
        home.sql("DELETE FROM records WHERE idx >= ?; UPDATE head SET checkpoint = ?", size, head)
    assert (await client.call("echo")).status == 503
    assert (await proxy.bare_client(None, "/readyz").send(method="GET")).status == 503
    assert len(upstream.received()) == 2


async def test_the_query_index_can_be_thrown_away(sample, filled):
    calls = await filled.calls()
    (filled.path / "audit.db-index").unlink()
    assert await filled.calls() == calls
    filled.sql("UPDATE indexed SET last_mac = x'00'; UPDATE calls SET outcome = 'denied'", file="audit.db-index")
    assert await filled.calls() == calls
    assert (await filled.verify())["status"] == "intact"


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        ("audit.db-index", "DELETE FROM indexed"),
        ("audit.db", "CREATE TABLE indexed (size, last_mac); INSERT INTO indexed VALUES (0, 0)"),
    ],
)
async def test_an_index_that_is_kept_from_being_made_again_is_caught(filled, file, statement):
    [denied] = await filled.calls("--outcome", "denied")
    filled.sql("UPDATE calls SET outcome = 'ok'", file="audit.db-index")
    filled.sql(statement, file=file)
    await filled.verify(status=1)
    assert "may be missing" in (await filled.run("log")).err
    assert (await filled.run("show", denied["call_id"], "--json")).objects()[0]["outcome"] == "denied"


async def test_a_damaged_index_says_that_it_can_be_deleted(filled):
    (filled.path / "audit.db-index").write_bytes(b"garbage" * 1000)
    assert "delete this file" in (await filled.run("log", status=1)).err


async def test_what_cannot_be_checked_exits_2(filled, tmp_path):
    await filled.run("verify", status=2, env={"MCP_AUDIT_HOME": str(tmp_path / "nothing")})
    assert not (tmp_path / "nothing").exists()
    shutil.rmtree(filled.path / "keys")
    assert (await filled.verify(status=2))["status"] == "could_not_check"
    assert "new keys are made only for an empty store" in (await filled.run("serve", status=1)).err
