"""Someone who can write to the database, and lacks the key, changes nothing unnoticed."""

import json
import re
import shutil
from itertools import compress, groupby

import apsw
import psycopg
import pytest

from mcp_audit_proxy.cli.verify import verify_store
from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger import merkle
from mcp_audit_proxy.ledger.checkpoint import SigningKey
from tests.support.home import eventually
from tests.support.sample import copy, copy_database

pytestmark = pytest.mark.databases("sqlite", "postgres")

FILES = ("audit.db", "audit.db-index")
COLUMNS = (
    "SELECT t.name, c.name, c.pk FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table'",
    """SELECT relname, attname, attnum = ANY(indkey) FROM pg_class t JOIN pg_attribute ON attrelid = t.oid
       LEFT JOIN pg_index ON indrelid = t.oid AND indisprimary
       WHERE relnamespace = CAST(current_schema() AS regnamespace) AND relkind = 'r' AND attnum > 0 ORDER BY 1""",
)


async def caught(home):
    with pytest.raises(Tampered) as found:
        await verify_store(home.settings, lambda done, total: None)
    return found.value


# Their rows belong to no one record, so other tests alter these.
COUNTS = ("indexed", "counted", "activity")


def restore(sample, home):
    copy_database(sample.home, home)


def tables(home):
    """Each table that holds rows and that queries trust, with its columns and its primary key."""
    for file in FILES[: 1 if home.database_url else 2]:
        for table, columns in groupby(home.sql(COLUMNS[bool(home.database_url)], file=file), lambda row: row[0]):
            _, names, in_key = zip(*columns, strict=True)
            if table not in ("writers", "credentials", "board", "memory_vectors", "leases", *COUNTS):
                yield file, table, names, ", ".join(compress(names, in_key)) or names[0]


def changes(value):
    if isinstance(value, bytes):
        return [value[:-2] + bytes([value[-2] ^ 1]) + value[-1:], value.hex(), None]
    if isinstance(value, str) and re.fullmatch("([0-9a-f]{2})+", value):
        return [f"{value}x", bytes.fromhex(value), None]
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
    assert (verdict["status"], verdict["records"], verdict["payloads"] + verdict["erased"], verdict["proven"]) == (
        "intact",
        *[size] * 3,
    )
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
                except (
                    apsw.ConstraintError,
                    apsw.MismatchError,
                    psycopg.IntegrityError,
                    psycopg.DataError,
                    psycopg.ProgrammingError,
                ):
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
        for statement in (one, f"DELETE FROM {table}", f"DROP TABLE {table}")[
            : 3 if table not in ("entries", "calls") else 2
        ]:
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
    indexes = [str(leaf["index"]) for leaf in filled.leaves() if leaf["ns"] == bob["ns"]]
    filled.sql(f"DELETE FROM records WHERE idx IN ({', '.join(indexes)})")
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
    copy_database(sample.earlier, home)
    return len(home.leaves())


def appended_to(sample, home):
    home.sql("INSERT INTO records SELECT idx + 1, leaf, mac, sealed FROM records ORDER BY idx DESC LIMIT 1")
    return len(home.leaves()) - 1


def chain_end_rewound(sample, home):
    carol = home.leaves("token")[2]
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


@pytest.mark.databases("sqlite")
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
    copy(sample.home, filled)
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
    if deleted and home.database_url:
        home.sql("DROP TABLE head, records")
    elif deleted:
        (home.path / "audit.db").unlink()
        await eventually(lambda: "deleted or replaced" in proxy.log.read_text())
    else:
        home.sql("DELETE FROM records WHERE idx >= ?; UPDATE head SET checkpoint = ?", size, head)
    assert (await client.call("echo")).status == 503
    assert (await proxy.bare_client(None, "/readyz").send(method="GET")).status == 503
    assert len(upstream.received()) == 2


async def test_the_query_index_can_be_thrown_away(sample, filled):
    calls = await filled.calls()
    if filled.database_url:
        filled.sql("DROP TABLE indexed, entries, calls")
    else:
        (filled.path / "audit.db-index").unlink()
    assert await filled.calls() == calls
    filled.sql("UPDATE indexed SET last_mac = NULL; UPDATE calls SET outcome = 'denied'", file="audit.db-index")
    assert await filled.calls() == calls
    assert (await filled.verify())["status"] == "intact"


@pytest.mark.parametrize(
    ("file", "statement"),
    [
        ("audit.db-index", "DELETE FROM indexed"),
        ("audit.db", "CREATE TABLE indexed (size, last_mac); INSERT INTO indexed VALUES (0, 0)"),
    ],
)
@pytest.mark.databases("sqlite")
async def test_an_index_that_is_kept_from_being_made_again_is_caught(filled, file, statement):
    [denied] = await filled.calls("--outcome", "denied")
    filled.sql("UPDATE calls SET outcome = 'ok'", file="audit.db-index")
    filled.sql(statement, file=file)
    await filled.verify(status=1)
    assert "may be missing" in (await filled.run("log")).err
    assert (await filled.run("show", denied["call_id"], "--json")).objects()[0]["outcome"] == "denied"


@pytest.mark.databases("sqlite")
async def test_a_damaged_index_says_that_it_can_be_deleted(filled):
    (filled.path / "audit.db-index").write_bytes(b"garbage" * 1000)
    assert "delete this file" in (await filled.run("log", status=1)).err


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM indexed",
        "ALTER TABLE calls ENABLE ROW LEVEL SECURITY",
        "CREATE RULE hide AS ON INSERT TO calls DO INSTEAD NOTHING",
        "ALTER TABLE calls RENAME TO real_calls; CREATE VIEW calls AS SELECT * FROM real_calls",
        "ALTER TABLE tokens RENAME TO real_tokens; CREATE VIEW tokens AS SELECT * FROM real_tokens",
        "INSERT INTO head SELECT checkpoint, 0, chains_mac FROM head",
    ],
)
async def test_what_could_show_readers_different_rows_is_caught(filled, statement):
    filled.sql(statement)
    await filled.verify(status=1)


async def test_what_cannot_be_checked_exits_2(filled, tmp_path):
    await filled.run("verify", status=2, env={"MCP_AUDIT_HOME": str(tmp_path / "nothing")})
    assert not (tmp_path / "nothing").exists()
    shutil.rmtree(filled.path / "keys")
    assert (await filled.verify(status=2))["status"] == "could_not_check"
    says = "there are no keys" if filled.database_url else "new keys are made only for an empty store"
    assert says in (await filled.run("serve", status=1)).err
