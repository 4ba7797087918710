"""The real SDK against a stand-in. Whatever the model does, nothing is lost or doubled, and every try is paid for."""

import asyncio
import json
from base64 import b64decode

import pytest

from tests.support.claude import NOTHING, fact, memory
from tests.support.home import eventually

pytestmark = pytest.mark.databases("sqlite", "postgres")

COST = (1000 * 0.1 + 200 * 0.5) / 1e6
FOUND = {"memories": [memory("Likes short answers.")], "facts": [fact("prefers_editor", "vim")]}


async def agent(home, claude, more="", path="/mcp"):
    proxy = await home.serve_toml(claude.table(more))
    return proxy, await proxy.client(path=path, token=await home.token("alice", "--scope", "memory,audit"))


async def settled(client, seconds=30):
    async def stats():
        found = await client.data("get_memory_stats")
        return not found["pending_extractions"] and found

    return await eventually(stats, seconds)


async def texts(client):
    return sorted(one["text"] for one in (await client.data("inspect_memories", limit=50))["memories"])


async def test_a_key_in_the_environment_sends_nothing(home, claude):
    proxy = await home.serve_stdio(env={"ANTHROPIC_API_KEY": "stray", "ANTHROPIC_BASE_URL": claude.url})
    client = await proxy.client(token=await home.token("alice", "--scope", "memory,audit"))
    await client.call("store_memory", text="I use vim")
    for answer in (
        await client.call("consolidate_memories"),
        await client.call("score_response", query="q", response="r"),
    ):
        assert answer.result["structuredContent"]["code"] == "NO_API_KEY"
    assert (await settled(client))["total"] == 1
    assert not claude.requests
    assert (await client.http.get(f"{proxy.base}/.well-known/agent-card.json")).status == 404


async def test_extraction_outlasts_every_passing_failure_and_each_try_is_on_record(home, claude):
    claude.replies = [429, 529, "cut", "hang", FOUND]
    _, client = await agent(home, claude, "timeout_seconds = 1", "/mcp?session=run-1")
    stored = await client.call("store_memory", text="I use vim, and keep it brief")
    source = stored.result["structuredContent"]["data"]["memory_id"]
    assert (await client.data("search_memories", query="brief"))["total"] == 1
    assert (await settled(client))["failed_extractions"] == 0
    assert await texts(client) == [
        "I use vim, and keep it brief",
        "Likes short answers.",
        "The prefers_editor of user is vim.",
    ]
    [held] = (await client.data("recall_facts"))["facts"]
    assert (held["value"], held["derived_from"]) == ("vim", [source])
    assert claude.requests[3]["max_tokens"] > claude.requests[2]["max_tokens"]
    assert "$ref" not in claude.requests[0]["output_config"]["format"]["schema"]
    ends = home.leaves("completion")
    assert [one["status"] for one in ends] == ["http_429", "http_529", "cut_off", "no_answer", "ok"]
    assert {one["call"] for one in ends} == {stored.call_id}
    [session] = (await client.data("get_cost_summary"))["sessions"]
    assert (session["session_id"], session["llm_tokens_in"], session["cost_usd"]) == ("run-1", 2000, 2 * COST)
    assert session["unsettled_usd"] > 0
    assert json.loads((await client.data("export_compliance_report", limit=1))["ndjson"])["cost_usd"] == 2 * COST
    assert "prompt" in (await home.run("show", stored.call_id)).out
    await home.verify()


async def test_a_refusal_fails_visibly_and_can_be_retried(home, claude):
    claude.replies = ["refusal", FOUND]
    _, client = await agent(home, claude)
    await client.call("store_memory", text="I use vim")
    assert (await settled(client))["failed_extractions"] == 1
    [job] = (await home.run("memory", "jobs", "--namespace", "alice", "--json")).objects()
    assert (job["state"], job["error"].split(":")[0]) == ("failed", "MODEL_REFUSED")
    await home.run("memory", "jobs", "--namespace", "alice", "--retry")
    assert (await settled(client))["total"] == 3


async def test_what_is_extracted_passes_the_rules_for_any_write(home, claude):
    proxy, client = await agent(home, claude)
    weak = await proxy.client(token=await home.token("alice", "--authority", "0.3"))
    for predicate, value in (("prefers_editor", "vim"), ("prefers_editor", "zed"), ("role", "admin")):
        await client.call("remember_fact", subject="user", predicate=predicate, value=value)
    made_up = fact("timezone", "UTC", "not in the text")
    claude.replies = [{**NOTHING, "facts": [fact("prefers_editor", "vim"), made_up, fact("name", "Al")]}]
    await client.call("store_memory", text="Al said vim")
    await settled(client)
    claude.replies = [{**NOTHING, "facts": [fact("role", "guest"), fact("pronouns", "they")]}]
    await weak.call("store_memory", text="they are a guest")
    await settled(client)
    held = {one["predicate"]: (one["value"], one["authority"]) for one in (await client.data("recall_facts"))["facts"]}
    assert held == {"name": ("Al", 1), "prefers_editor": ("zed", 1), "pronouns": ("they", 0.3), "role": ("admin", 1)}


async def test_a_late_extraction_does_not_replace_what_was_restated_after_its_text(home, claude):
    restated = asyncio.Event()

    async def late(_):
        await restated.wait()
        return FOUND

    claude.replies, editor = [late], {"subject": "user", "predicate": "prefers_editor"}
    _, client = await agent(home, claude)
    await client.call("remember_fact", **editor, value="zed")
    await client.call("store_memory", text="I use vim")
    assert (await client.data("remember_fact", **editor, value="zed"))["status"] == "already_known"
    restated.set()
    await settled(client)
    assert [one["value"] for one in (await client.data("recall_facts"))["facts"]] == ["zed"]


async def test_what_was_extracted_goes_when_its_text_does(home, claude):
    claude.replies = [FOUND]
    _, client = await agent(home, claude)
    source = (await client.data("store_memory", text="I use vim"))["memory_id"]
    assert (await settled(client))["total"] == 3
    await home.run("memory", "rectify", source, "I use nothing", "--namespace", "alice", "--reason", "wrong")
    assert await texts(client) == ["I use nothing"]
    await home.verify()


async def test_jobs_do_not_wait_a_day_for_what_is_only_set_aside(home, claude):
    async def slow(_):
        await asyncio.sleep(0.3)
        return NOTHING

    claude.otherwise = slow
    _, client = await agent(home, claude, "daily_budget_usd = 0.007")
    await asyncio.gather(*(client.call("store_memory", text=f"text {n}") for n in range(6)))
    assert ((await settled(client))["failed_extractions"], len(claude.requests)) == (0, 6)


async def test_replicas_share_the_queue_through_kill_9(home, claude):
    async def about(prompt):
        await asyncio.sleep(0.05)
        return {**NOTHING, "memories": [memory(f"from {json.loads(prompt)['text']}")]}

    claude.replies, claude.otherwise = ["hang"] * 4, about
    proxy, client = await agent(home, claude, "timeout_seconds = 3")
    await asyncio.gather(*(client.call("store_memory", text=f"text {n}") for n in range(20)))
    await eventually(lambda: len(claude.requests) == 4)
    await proxy.stop(9)
    others = [await home.serve_toml(claude.table("timeout_seconds = 3")) for _ in range(2)]
    client = await others[0].client(token=client.token)
    await settled(client)
    assert await texts(client) == sorted(f"{start}text {n}" for n in range(20) for start in ("", "from "))
    assert len(claude.requests) == 24
    await home.verify()


@pytest.mark.parametrize("scope", [["--contains", "quixley"], []], ids=["text", "namespace"])
async def test_an_erasure_in_mid_extraction_leaves_nothing(home, claude, scope):
    erased = asyncio.Event()

    async def late(_):
        await erased.wait()
        return {**NOTHING, "memories": [memory("She keeps falcons.")]}

    claude.otherwise = late
    _, client = await agent(home, claude)
    for n in range(6):
        await client.call("store_memory", text=f"Quixley note {n}")
    await eventually(lambda: len(claude.requests) == 4)
    await home.run("erase", "--namespace", "alice", *scope, "--yes")
    erased.set()
    await eventually(lambda: len(home.leaves("completion")) == 4)
    await asyncio.sleep(0.3)
    left = b"".join(b64decode(one.get("payload", "")) for one in (await home.run("export", "--payloads")).objects())
    assert (b"Quixley" in left, b"falcons" in left, len(claude.requests)) == (False, False, 4)
    assert not home.sql("SELECT id FROM memories UNION SELECT id FROM memory_jobs")
    assert all(one["cost"] for one in home.leaves("completion"))
    await home.verify()


async def test_the_daily_budget_holds_for_each_namespace_however_many_ask_at_once(home, claude):
    claude.otherwise = {"reasoning": "fine", "issues": ["one"], "score": 1.7}
    price = 'name = "mine"\ndaily_budget_usd = 0.05\nprices.mine = { input = 2, output = 5 }'
    proxy, client = await agent(home, claude, price)
    codes = []
    while "BUDGET_EXCEEDED" not in codes[-8:-7]:
        asked = (client.call("score_response", query="q", response="r", session_id="job-7") for _ in range(8))
        codes += sorted(one.result["structuredContent"].get("code", "") for one in await asyncio.gather(*asked))
    costs = await client.data("get_cost_summary", session_id="job-7")
    assert 0.02 < costs["total_cost_usd"] == pytest.approx(len(claude.requests) * 0.003)
    assert (costs["total_cost_usd"] <= 0.05, costs["sessions"][0]["session_id"]) == (True, "job-7")
    await client.call("store_memory", text="waits for tomorrow")
    await eventually(lambda: len(home.leaves("memory.job")) >= 3)
    assert (await client.data("get_memory_stats"))["pending_extractions"] == 1
    bob = await proxy.client(token=await home.token("bob", "--scope", "audit"))
    assert await bob.data("score_response", query="q", response="r") == {
        "score": 1,
        "reasoning": "fine",
        "issues": ["one"],
    }


async def test_new_namespaces_do_not_get_around_the_total_budget(home, claude):
    claude.otherwise = {"reasoning": "fine", "issues": [], "score": 1}
    price = 'name = "mine"\ntotal_daily_budget_usd = 0.05\nprices.mine = { input = 2, output = 5 }'
    proxy, _ = await agent(home, claude, price)
    client = await proxy.client(token=await home.token("chat", "--delegate", "--scope", "audit"), modern=True)
    for user in range(20):
        frame = client.call_frame("score_response", query="q", response="r")
        last = await client.send(frame, {"X-Audit-User": str(user)})
    assert "the total daily budget" in last.text
    assert 0.02 < len(claude.requests) * 0.003 <= 0.05


async def test_consolidation_has_a_dry_run_and_keeps_the_originals_as_history(home, claude):
    claude.otherwise = {"mergeable": True, "text": "The team deploys on Fridays at noon.", "type": "procedure"}
    _, client = await agent(home, claude, "extract = false")
    alike = ["The team deploys on Fridays", "the team deploys on fridays at noon"]
    for text in (*alike, "Lunch is at one"):
        await client.call("store_memory", text=text, topic="Ops")
    await client.call("store_memory", text=alike[0], topic="other")
    before = await texts(client)
    dry = await client.data("consolidate_memories", topic="ops", dry_run=True)
    assert (dry["groups_found"], dry["memories_consolidated"], await texts(client)) == (1, 2, before)
    claude.replies = [529]
    [made] = (await client.data("consolidate_memories", topic="ops"))["created"]
    assert await texts(client) == ["Lunch is at one", alike[0], made["text"]]
    history = (await client.data("inspect_memories", history_of=made["id"]))["superseded"]
    assert sorted(one["text"] for one in history) == alike
    assert (await client.data("consolidate_memories", topic="ops"))["groups_found"] == 0
    await home.verify()


@pytest.mark.databases("sqlite")
async def test_a_model_needs_a_key_and_a_price(home, claude):
    for table, word in (("[model]\nname = 'claude-haiku-5-5'", "api_key"), (claude.table("name = 'new'"), "price")):
        assert word in (await home.run("serve", "--config", home.write_toml(table), status=1)).err
    await home.run("token", "create", "a", "--config", home.write_toml('[model]\napi_key = "${NOT_SET}"'))


@pytest.mark.parametrize(("threshold", "cost"), [(1000, 0.003), (999, 0.009)])
async def test_a_long_prompt_costs_its_multiple(home, claude, threshold, cost):
    claude.otherwise = {"reasoning": "fine", "issues": [], "score": 1}
    price = f"{{ input = 2, output = 5, long_prompt_tokens = {threshold}, long_prompt_times = 3 }}"
    _, client = await agent(home, claude, f'name = "mine"\nprices.mine = {price}')
    await client.data("score_response", query="q", response="r")
    assert (await client.data("get_cost_summary"))["total_cost_usd"] == pytest.approx(cost)
