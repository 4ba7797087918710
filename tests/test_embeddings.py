"""Search by meaning: with the real local model, and with a stand-in for Bedrock."""

import asyncio
import hashlib
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web
from huggingface_hub import try_to_load_from_cache

from mcp_audit_memory import vectors
from mcp_audit_memory.models import DEFAULT_MODELS
from tests.support.home import eventually

pytestmark = pytest.mark.databases("sqlite", "postgres")
TEXTS = ["My puppy chewed the sofa", "The invoice is overdue", "We sailed across the fjord"]


@pytest.fixture
def local():
    if not isinstance(try_to_load_from_cache(DEFAULT_MODELS["local"], "tokenizer.json"), str):
        pytest.skip("the embedding model is missing; run `make tools`")
    return {"MCP_AUDIT_MEMORY_EMBEDDINGS": "", "HF_HUB_OFFLINE": "1"}


class Bedrock:
    """InvokeModel as AWS documents it for Titan. Texts that begin alike get the same vector."""

    def __init__(self):
        self.texts, self.paths, self.gate, self.status = [], set(), asyncio.Event(), 200
        self.gate.set()

    async def handle(self, request):
        body = await request.json()
        self.texts.append(text := body["inputText"])
        self.paths.add(request.path)
        assert request.headers["Authorization"].startswith("AWS4-HMAC-SHA256")
        await self.gate.wait()
        if (status := 400 if "refused" in text else self.status) != 200:
            kind = "ValidationException" if status == 400 else "ThrottlingException"
            return web.json_response({"message": "no"}, status=status, headers={"x-amzn-ErrorType": kind})
        vector = np.frombuffer(hashlib.shake_256(text[:3].encode()).digest(body["dimensions"]), np.int8) / 128
        return web.json_response({"embedding": vector.tolist(), "inputTextTokenCount": 1})


@pytest.fixture
async def bedrock():
    server = web.Server((stand_in := Bedrock()).handle)
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0)
    stand_in.env = {
        "MCP_AUDIT_MEMORY_EMBEDDINGS": "bedrock",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
    }
    yield stand_in
    listener.close()
    await server.shutdown(0.01)


async def embedded(client):
    async def none_pending():
        return (await client.data("get_memory_stats"))["pending_embeddings"] == 0

    await eventually(none_pending, 40)


async def found(client, query, **options):
    return [result["text"] for result in (await client.data("search_memories", query=query, **options))["results"]]


async def store(client, texts=TEXTS, **more):
    return [(await client.data("store_memory", text=text, **more))["job_id"] for text in texts]


async def test_with_the_extra_installed_memories_are_found_by_meaning_and_no_other_namespace_matters(home, local):
    async def scores():
        return (await client.data("search_memories", query="a dog on a boat", recency_weight=0))["results"]

    client = await (proxy := await home.serve(env=local)).client()
    ids = await store(client)
    await embedded(client)
    assert (await found(client, "dog"))[0] == TEXTS[0]
    assert (await found(client, "unpaid bill"), await found(client, "quantum chromodynamics")) == ([TEXTS[1]], [])
    before, bob = [one["score"] for one in await scores()], await proxy.client("bob")
    await store(bob, ["a dog on a boat"] * 3)
    await embedded(bob)
    assert [one["score"] for one in await scores()] == before
    await client.data("delete_memory", memory_id=ids[0])
    assert TEXTS[0] not in await found(client, "dog")
    assert TEXTS[1] in (await home.run("memory", "search", "unpaid bill", "--namespace", "alice", env=local)).out
    assert (len(home.sql("SELECT 1 FROM memory_vectors")), (await home.verify())["status"]) == (5, "intact")


async def test_an_edited_or_swapped_vector_is_caught(home, bedrock):
    client = await (proxy := await home.serve(env=bedrock.env)).client()
    await store(client)
    await embedded(client)
    await proxy.stop()
    first, second, _ = sorted(home.sql("SELECT memory, model, ns, serial, sealed FROM memory_vectors"))
    for column, place in (("model", 1), ("ns", 2), ("serial", 3), ("sealed", 4)):
        update = f"UPDATE memory_vectors SET {column} = ? WHERE memory = ?"
        home.sql(update, "x" if place < 3 else second[place], first[0])
        assert "memory_vectors" in (await home.verify(status=1))["reason"]
        home.sql(update, first[place], first[0])


async def test_embedding_is_off_the_call_path_and_survives_a_kill_and_a_change_of_model(home, bedrock, local, tmp_path):
    client = await (proxy := await home.serve(env=bedrock.env)).client()
    await asyncio.sleep(0.5)
    assert bedrock.texts == []
    bedrock.gate.clear()
    await asyncio.wait_for(store(client, [*TEXTS, "this one is refused"]), 10)
    await proxy.stop(signal.SIGKILL)
    bedrock.gate.set()
    client = await (proxy := await home.serve(env=bedrock.env)).client(token=client.token)
    await embedded(client)
    assert (await found(client, "My "), await found(client, "refused")) == ([TEXTS[0]], ["this one is refused"])
    assert (await found(client, "Theatre"), bedrock.paths) == (
        [TEXTS[1]],
        {"/model/amazon.titan-embed-text-v2:0/invoke"},
    )
    await proxy.stop()

    bedrock.texts.clear()
    client = await (proxy := await home.serve(env=bedrock.env)).client(token=client.token)
    assert (await found(client, "Theatre"), set(bedrock.texts) & set(TEXTS)) == ([TEXTS[1]], set())
    await proxy.stop()

    source = Path(try_to_load_from_cache(DEFAULT_MODELS["local"], "tokenizer.json")).parent
    folder = {"MCP_AUDIT_MEMORY_MODEL": str(shutil.copytree(source, tmp_path / "my model"))}
    client = await (await home.serve(env=local | folder)).client(token=client.token)
    await embedded(client)
    assert (await found(client, "dog"))[0] == TEXTS[0]


async def test_while_the_model_fails_words_still_find_and_afterwards_it_catches_up(home, bedrock):
    bedrock.status = 429
    client = await (proxy := await home.serve(env=bedrock.env)).client()
    await store(client)
    data = await client.data("search_memories", query="invoice")
    assert (data["total"], data["by_meaning"]) == (1, False)
    await eventually(lambda: "not being embedded" in proxy.log.read_text())
    bedrock.status = 200
    await embedded(client)
    assert await found(client, "Theatre") == [TEXTS[1]]


@pytest.mark.databases("postgres")
async def test_pgvector_gives_the_same_results_and_holds_no_vector_that_a_model_made(home, local):
    async def results(client, **options):
        found = (await client.data("search_memories", query="a dog on a boat", recency_weight=0, **options))["results"]
        return {result["text"]: result["score"] for result in found}

    client = await (proxy := await home.serve(env=local)).client()
    ids = await store(client)
    await store(await proxy.client("bob"), TEXTS[:1])
    await store(client, ["a labrador in a canoe"], topic="pets")
    await embedded(client)
    remote = await (await home.serve(env=local | {"MCP_AUDIT_MEMORY_PGVECTOR": "true"})).client(token=client.token)
    await results(remote)
    await eventually(lambda: len(home.sql("SELECT 1 FROM memory_pgvectors")) == 5)
    for options in ({}, {"topic": "pets"}):
        assert await results(remote, **options) == pytest.approx(await results(client, **options), abs=0.002) != {}
    rows = home.sql("SELECT CAST(embedding AS TEXT) FROM memory_pgvectors ORDER BY memory")
    alices, bobs = (np.array(rows[place][0].strip("[]").split(","), float) for place in (0, 3))
    assert abs(alices @ bobs) < 0.3
    await client.data("delete_memory", memory_id=ids[0])
    assert (len(home.sql("SELECT 1 FROM memory_pgvectors")), (await home.verify())["status"]) == (4, "intact")
    home.sql("UPDATE memory_pgvectors SET embedding = ?", rows[0][0])
    await home.verify(status=1)


@pytest.mark.databases("sqlite")
async def test_a_setting_that_cannot_work_is_named(home, local):
    assert "database_url" in (await home.run("serve", env=local | {"MCP_AUDIT_MEMORY_PGVECTOR": "1"}, status=1)).err
    assert (
        "has no model.onnx"
        in (await home.run("serve", env=local | {"MCP_AUDIT_MEMORY_MODEL": "/no/such"}, status=1)).err
    )


def test_among_many_vectors_the_shortcut_finds_the_nearest():
    chance = np.random.default_rng(6)
    matrix, store = chance.normal(size=(20_000, 100)), vectors.Vectors(100)
    store.reserve(len(matrix))
    store.put(np.arange(len(matrix)), [vectors.pack(row) for row in matrix])
    for wanted in chance.integers(len(matrix), size=20):
        positions, cosines = store.nearest(
            vectors.unit(matrix[wanted] + chance.normal(size=100)), np.ones(len(matrix), bool)
        )
        assert positions[cosines.argmax()] == wanted


@pytest.mark.databases("postgres")
async def test_a_database_that_refuses_pgvector_still_takes_calls_and_searches_by_words(home, local, postgres):
    name = home.schema
    for statement in (f"CREATE ROLE {name} LOGIN", f"CREATE DATABASE {name} OWNER {name}"):
        postgres.sql(statement)
    home.use_postgres(postgres.url.replace("audit@", f"{name}@").removesuffix("postgres") + name)
    client = await (proxy := await home.serve(env=local | {"MCP_AUDIT_MEMORY_PGVECTOR": "true"})).client()
    await store(client, ["a labrador in a canoe"])
    await eventually(lambda: 'extension \\"vector\\"' in proxy.log.read_text())
    assert await found(client, "labrador") == ["a labrador in a canoe"]
    assert (await home.verify())["status"] == "intact"
