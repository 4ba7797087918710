"""However a frame is spelt, what the official SDKs' servers run is what the log says was asked."""

import asyncio
import json
import random
import socket
import sys
from base64 import b64decode
from contextlib import suppress

import pytest

from tests.support.home import eventually
from tests.support.postgres import free_port
from tests.support.tools import ROOT, program, tool_path

TEXTS = ['"a"', '"A"', '"\\u0061"', '"é"', '"e\u0301"', '"\u2028"', '"\\n"', '"\\u0000"', '"\\ud83d\\ude00"', '"\\/"']
VALUES = [*TEXTS, "1", "-0", "1.0", "1e2", "9007199254740991", "true", "null", "[]", "[1,{}]"]
INVALID = ["NaN", "01", "'a'", '"\t"', "1/**/", "{,}"]
SPACES = ["", "", " ", "\t", "\n", "\r\n", "\r"]


def odd_frame(chance, number):
    def rarely(usual, *others):
        return chance.choice(others) if chance.random() < 0.03 else usual

    def key(name):
        escaped = "".join(rarely(letter, f"\\u{ord(letter):04x}") for letter in name)
        return f'"{rarely(escaped, name.title(), name.replace("s", "ſ"), name + " ")}"'

    def table(members, *decoys):
        members = [*members, *(decoy for decoy in decoys if rarely(False, True))]
        chance.shuffle(members)
        return "{" + ",".join(chance.choice(SPACES).join(("", name, ":", value, "")) for name, value in members) + "}"

    def arguments(more):
        own = [(name, rarely(chance.choice(VALUES), *INVALID)) for name in chance.sample(TEXTS, chance.randrange(3))]
        return table([('"number"', str(number)), *own, *more])

    params = table(
        [(key("name"), chance.choice(TEXTS)), (key("arguments"), arguments([('"inner"', arguments([]))]))],
        (key("name"), '"decoy"'),
        (key("arguments"), arguments([('"decoy"', "1")])),
    )
    method = rarely('"tools/call"', '"tools\\/call"', '"Tools/Call"', '"tools/call "')
    envelope = [(key("jsonrpc"), '"2.0"'), (key("id"), str(number)), (key("method"), method), (key("params"), params)]
    frame = table(envelope, (key("method"), '"ping"'), (key("params"), "{}"))
    return rarely(frame, f"[{frame}]", f"{frame}\n{frame}", f"\ufeff{frame}", f"{frame}\0").encode()


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("sdk", ["python", "typescript"])
async def test_each_call_that_ran_was_recorded_as_that_call(home, tmp_path, sdk, transport):
    trace, port, servers = tmp_path / "ran", free_port(), ROOT / "tests/servers"
    command = [sys.executable, servers / "witness.py", trace]
    if sdk == "typescript":
        modules = tool_path("npm/node_modules")
        command = ["env", f"NODE_PATH={modules}", program("node"), servers / "witness.cjs", trace]

    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    if transport == "http":
        home.processes.append(await asyncio.create_subprocess_exec(*command, str(port)))
        await eventually(listening, 60)
    proxy = await (home.serve(f"http://127.0.0.1:{port}/mcp") if transport == "http" else home.serve("--", *command))
    client, chance, count = await proxy.client(), random.Random(f"{sdk} {transport}"), 600

    async def lane(frames):
        for frame in frames:
            # A stdio server does not answer a frame that it cannot read.
            with suppress(TimeoutError):
                await asyncio.wait_for(client.send(frame), 2)

    frames = iter([odd_frame(chance, number) for number in range(10, 10 + count)])
    await asyncio.gather(*(lane(frames) for _ in range(16)))

    recorded = []
    for line in (await home.run("export", "--payloads")).objects()[1:-1]:
        context, _, frame = b64decode(line["payload"]).partition(b"\n")
        if json.loads(line["leaf"])["kind"] == "request":
            recorded.append([json.loads(context).get("tool"), json.loads(frame).get("params", {}).get("arguments", {})])
    ran = [json.loads(line) for line in trace.read_text().split("\n")[:-1]]
    assert count / 3 < len(ran) < count * 0.9
    for call in ran:
        assert call in recorded
        recorded.remove(call)
