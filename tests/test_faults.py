"""The process is killed, or one write fails, at each step in turn. The log verifies, and the work can be finished."""

import itertools
import json
import shutil
from base64 import b64decode

import pytest

from tests.support.client import MODERN_META
from tests.support.faults import run
from tests.support.home import STDIO_SERVER
from tests.support.tools import ROOT

pytestmark = [pytest.mark.parametrize("how", ["kill", "fail"]), pytest.mark.timeout(600)]
both = pytest.mark.databases("sqlite", "postgres")


def calls(*wanted):
    frames = (
        {"method": "tools/call", "params": {"name": tool, "arguments": arguments, "_meta": MODERN_META}}
        for tool, arguments in wanted
    )
    return "".join(f"{json.dumps({'jsonrpc': '2.0', 'id': n} | one)}\n" for n, one in enumerate(frames)).encode()


async def wrap(home, namespace, *wanted, fault=None):
    arguments = ("wrap", "--namespace", namespace, "--memory", "--", *STDIO_SERVER)
    return await run(home, *arguments, stdin=calls(*wanted), fault=fault)


async def verified(home, *options):
    """The payloads of a log that verifies, by kind."""
    assert (await run(home, "verify", "--json", *options)).objects()[0]["status"] == "intact"
    found = {"request": "", "result": ""}
    for line in (await run(home, "export", "--payloads")).objects()[1:-1]:
        kind = json.loads(line["leaf"])["kind"]
        found[kind] = found.get(kind, "") + b64decode(line.get("payload", "")).decode()
    return found


async def memories(home, namespace):
    return (await run(home, "memory", "list", "--namespace", namespace, "--limit", "1000", "--json")).out


@both
async def test_a_call_runs_and_is_answered_only_once_it_is_recorded(home, how, tmp_path):
    (trace := tmp_path / "ran").touch()
    await wrap(home, "alice", ("echo", {}))
    endings = set()
    for step in itertools.count():
        wanted = ("note", {"path": str(trace), "text": f"note-{step}."}), ("store_memory", {"text": f"memory-{step}."})
        if not (ran := await wrap(home, "alice", *wanted, fault=(how, step))):
            break
        recorded, has_run = await verified(home), f"note-{step}." in trace.read_text()
        answered = {frame["id"] for frame in ran.objects() if "result" in frame and not frame["result"].get("isError")}
        remembered = f"memory-{step}." in await memories(home, "alice")
        assert (0 in answered) <= (f"note-{step}." in recorded["result"]) <= has_run
        assert has_run <= (f"note-{step}." in recorded["request"])
        assert (1 in answered) <= remembered <= (f"memory-{step}." in recorded["request"])
        endings.add((has_run, 0 in answered))
    assert (True, True) in endings
    assert how == "fail" or endings >= {(False, False), (True, False)}
    assert len(notes := trace.read_text().split()) == len(set(notes))


@both
async def test_an_erasure_takes_nothing_else_and_can_be_finished(home, how):
    await wrap(home, "alice", ("echo", {"text": "her own"}), ("store_memory", {"text": "her own"}))
    for step in itertools.count():
        await wrap(home, "alice", ("echo", {"text": "Maria Lopez"}), ("store_memory", {"text": "Maria Lopez"}))
        erase = ("erase", "--namespace", "alice", "--subject", "Maria Lopez", "--yes")
        if not (ran := await run(home, *erase, fault=(how, step))):
            break
        left = str(await verified(home)) + await memories(home, "alice")
        assert ran.status or "Maria" not in left
        await run(home, *erase)
        recorded, kept = await verified(home), await memories(home, "alice")
        assert "Maria" not in str(recorded) + kept
        assert all("her own" in place for place in (recorded["request"], recorded["result"], kept))
    assert step > 10


@both
async def test_after_a_rotation_the_first_key_verifies_and_every_payload_opens(home, how):
    await wrap(home, "alice", ("echo", {"text": "from before"}))
    first = (await run(home, "key", "show")).out.strip()
    for step in itertools.count():
        if not await run(home, "key", "rotate", fault=(how, step)):
            break
        assert "from before" in (await verified(home, "--key", first))["result"]
        await run(home, "token", "create", f"after-{step}")
    assert step > 10


@both
async def test_a_first_start_leaves_a_store_that_the_next_can_use(home, how):
    shutil.copytree(home.path, blank := home.path.with_name("blank")) if home.database_url else None
    for step in itertools.count():
        if not await run(home, "token", "create", "alice", fault=(how, step)):
            break
        await run(home, "token", "create", "bob")
        await verified(home)
        shutil.rmtree(home.path)
        if home.database_url:
            home.sql(f"DROP SCHEMA {home.schema} CASCADE")
            shutil.copytree(blank, home.path)
    assert step > 10


@both
async def test_a_migration_loses_no_call_or_memory(home, how):
    released = ROOT / "tests/stores/version-1"
    facts = json.loads((released / "facts.json").read_text())
    for step in itertools.count():
        shutil.copytree(released / "home", home.path, dirs_exist_ok=True)
        if home.database_url:
            home.sql(f"DROP SCHEMA IF EXISTS {home.schema} CASCADE")
            await run(home, "move")
        if not await run(home, "token", "create", "carol", fault=(how, step)):
            break
        await run(home, "token", "create", "dave")
        await verified(home, "--key", facts["key"])
        listed = (await run(home, "log", "--json", "--limit", "0")).objects()
        assert [call["call_id"] for call in listed] == facts["calls"]
        assert "Deploys run on Fridays" in await memories(home, "alice")
        shutil.rmtree(home.path)
    assert step > 10
