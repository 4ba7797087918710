"""What a released version stored still opens, whole."""

import json
import shutil

import pytest

from tests.support.home import Home
from tests.support.tools import ROOT

RELEASED = ROOT / "tests/stores/version-1"
FACTS = json.loads((RELEASED / "facts.json").read_text())


@pytest.mark.parametrize("name", ["whole", "namespace", "span"])
async def test_its_exports_verify(home, name):
    verdict = await home.verify(RELEASED / f"{name}.jsonl", "--key", FACTS["key"])
    assert verdict["status"] == ("intact" if name == "whole" else "partial")


@pytest.mark.databases("sqlite", "postgres")
async def test_its_store_verifies_and_goes_on_with_its_calls_tokens_and_memories(home):
    shutil.copytree(RELEASED / "home", home.path, dirs_exist_ok=True)
    assert (await Home(home.path).verify("--key", FACTS["key"]))["status"] == "intact"
    if home.database_url:
        await home.run("move")
    assert [call["call_id"] for call in await home.calls()] == FACTS["calls"]
    proxy = await home.serve()
    alice, bob = await proxy.client(token=FACTS["alice"]), await proxy.client(token=FACTS["bob"])
    for client, query, text, recalls in [
        (alice, "deploying", "Deploys run on Fridays", 2),
        (alice, "cafe", "The café in Zürich is closed", 1),
        (alice, "東京", "東京に住んでいます", 1),
        (bob, "deploying", "Bob deploys on Mondays", 1),
    ]:
        found = (await client.data("search_memories", query=query, limit=1))["results"][0]
        assert (found["text"], found["access_count"]) == (text, recalls)
    assert (await alice.data("store_memory", text="again", idempotency_key="key-0"))["cached"]
    assert await alice.data("delete_memory", memory_id=(await alice.data("inspect_memories"))["memories"][0]["id"])
    assert (await alice.data("get_memory_stats"))["total"] == 2
    await home.run("key", "rotate")
    kept = RELEASED / "home/checkpoints/latest"
    assert (await home.verify("--key", FACTS["key"], "--checkpoint", kept))["status"] == "intact"


@pytest.mark.databases("sqlite", "postgres")
@pytest.mark.parametrize("version", [2, 3])
async def test_a_store_with_an_erasure_a_rotation_and_a_large_payload_opens_whole(home, version):
    kept = RELEASED.with_name(f"version-{version}")
    facts = json.loads((kept / "facts.json").read_text())
    for file in [*kept.glob("*.jsonl"), kept / "receipt.json"]:
        await home.run("verify", file, "--key", facts["key"])
    shutil.copytree(kept / "home", home.path, dirs_exist_ok=True)
    if home.database_url:
        await home.run("move")
    alice = await (await home.serve()).client(token=facts["alice"])
    assert [call["call_id"] for call in await home.calls()] == facts["calls"]
    assert "a long line. " * 330 in (await home.records(facts["calls"][3]))[1]["frame"]
    assert (await alice.data("recall_facts"))["facts"][0]["value"] == "Bern"
    assert (await alice.data("search_memories", query="cafe"))["results"][0]["text"] == "The café in Zürich is closed"
    verdict = await home.verify("--key", facts["key"], "--checkpoint", kept / "home/checkpoints/latest")
    assert (verdict["status"], verdict["erased"]) == ("intact", 2)
