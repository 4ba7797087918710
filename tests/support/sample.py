"""One store with a little of everything, made through a real proxy once and copied for each test."""

import asyncio
import shutil

import pytest

from tests.support.home import Home, stdio_table


async def fill(path):
    home = Home(path / "home")
    proxy = await home.serve_stdio()
    alice, bob = await proxy.client(), await proxy.client("bob")
    await home.run("token", "create", "carol", "--expires", "90d")
    await home.run("token", "revoke", home.leaves("token")[-1]["token"])
    await alice.tools()
    for text in ("the first memory", "the second memory"):
        await alice.call("store_memory", text=text, idempotency_key=text)
    await alice.call("search_memories", query="first")
    await alice.send(b"[]")
    await proxy.stop()
    shutil.copytree(home.path, path / "earlier")
    proxy = await home.serve_toml(stdio_table("main", "primary = true\npin = true"))
    alice, bob = await proxy.client(token=alice.token), await proxy.client(token=bob.token)
    await asyncio.gather(alice.tools(), bob.tools())
    await asyncio.gather(*((alice, bob)[n % 2].call("echo", text=f"call {n}") for n in range(300)))
    await proxy.stop()
    await home.close()


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("sample")
    asyncio.run(fill(path))
    return path


@pytest.fixture
def filled(sample, home):
    shutil.copytree(sample / "home", home.path)
    return home
