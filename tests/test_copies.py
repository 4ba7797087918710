"""backup, restore and move."""

import resource
import shutil
from functools import partial

import pytest

from tests.support.home import Home
from tests.support.load import Load
from tests.support.pipe import Pipe

pytestmark = pytest.mark.databases("sqlite", "postgres")


async def test_a_backup_taken_under_load_verifies_and_restores(home, upstream, tmp_path):
    client = await (proxy := await home.serve(upstream.url)).client()
    await client.call("echo", text="x" * 3_000_000)
    async with Load([client]) as load:
        before, remembered = set(load.answered.values()), set(load.remembered)
        await home.run("backup", (backup := Home(tmp_path / "backups/monday")).path)
        await load.progress()
    assert load.failed == []
    verdict = await backup.verify()
    assert (verdict["status"], verdict["proven"], backup.path.stat().st_mode & 0o777) == (
        "intact",
        verdict["size"],
        0o700,
    )
    assert before <= {call["call_id"] for call in await backup.calls("--outcome", "ok")}
    assert "there already" in (await home.run("backup", backup.path, status=1)).err
    assert "holds a" in (await home.run("restore", backup.path, status=1)).err
    await proxy.stop()

    fresh = Home(tmp_path / "new machine", home.database_url)
    fresh.processes, fresh.clients = home.processes, home.clients
    await fresh.run("restore", backup.path)
    for command in (("serve", "--port", "0"), ("token", "create", "early"), ("key", "rotate")):
        assert "`mcp-audit-proxy recover`" in (await fresh.run(*command, status=1)).err
    assert "`recover`" in (await fresh.run("status")).out
    assert (await fresh.run("checkpoint")).out == (await backup.run("checkpoint")).out
    assert "No checkpoint shows" in (await fresh.run("recover", "--yes")).out
    again = await (await fresh.serve()).client(token=client.token)
    assert (await again.data("get_memory_stats"))["total"] >= len(remembered)
    assert (await fresh.verify())["status"] == "recovered"


async def test_a_backup_can_leave_out_the_keys_and_says_when_it_does_not_verify(filled, tmp_path):
    await filled.run("backup", bare := tmp_path / "bare", "--no-keys")
    assert not (bare / "keys").exists()
    assert "no keys" in (await Home(tmp_path / "empty").run("restore", bare, status=1)).err
    filled.sql("DELETE FROM records WHERE idx = 100")
    assert "record 100" in (await filled.run("backup", tmp_path / "bad", status=1)).err
    assert "record 100" in (await Home(tmp_path / "empty").run("restore", tmp_path / "bad", status=1)).err
    assert not (tmp_path / "empty/audit.db").exists()


@pytest.mark.databases("sqlite")
async def test_a_store_moves_to_postgres_with_the_same_root_and_the_old_one_is_retired(filled, postgres):
    local, before, calls = Home(filled.path), (await filled.run("checkpoint")).out, await filled.calls()
    assert "MCP_AUDIT_DATABASE_URL" in (await filled.run("move", status=1)).err
    filled.use_postgres(postgres.url)
    assert "`mcp-audit-proxy move`" in (await filled.run("serve", status=1)).err
    local.sql("UPDATE tokens SET created = created + 1")
    assert "altered" in (await filled.run("move", status=1)).err
    local.sql("UPDATE tokens SET created = created - 1")
    for _ in range(2):
        await filled.run("move")
    assert ((await filled.run("checkpoint")).out, await filled.calls()) == (before, calls)
    assert "was moved" in (await local.run("serve", status=1)).err
    client = await (await filled.replica("other").serve()).client()
    assert (await client.data("search_memories", query="second"))["total"] == 1
    assert (await filled.verify())["status"] == "intact"


@pytest.mark.databases("sqlite")
async def test_no_process_goes_on_with_a_store_that_has_moved(home, postgres, tmp_path):
    moving = {"MCP_AUDIT_DATABASE_URL": postgres.url, "MCP_AUDIT_DATABASE_SCHEMA": home.schema}
    proxy = await home.serve()
    assert "is running" in (await home.run("move", env=moving, status=1)).err
    await proxy.stop()
    idle = Pipe(await home.spawn("wrap", "--memory"))
    await idle.initialize()
    shutil.copytree(home.path, tmp_path / "twin")
    await home.run("move", env=moving)
    assert "not run" in (await idle.request("tools/call", {"name": "get_memory_stats"}))["error"]["message"]
    twin = Home(tmp_path / "twin")
    await twin.token()
    assert "holds a log already" in (await twin.run("move", env=moving, status=1)).err


@pytest.mark.databases("sqlite")
async def test_a_restore_that_runs_out_of_disk_leaves_no_store_and_can_be_run_again(filled, tmp_path):
    await filled.run("backup", backup := tmp_path / "backup")
    size, fresh = (backup / "audit.db").stat().st_size, Home(tmp_path / "fresh")
    for room in (size // 2, size - 8192):
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
        await fresh.run("restore", backup, status=1, preexec_fn=limit)
        assert not list(fresh.path.glob("*audit.db*"))
    await fresh.run("restore", backup)
    assert await fresh.calls() == await filled.calls()
