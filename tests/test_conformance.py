"""The official suite, through /mcp, against the SDK's own conformance server."""

import asyncio
import os
import re
import socket
import sys
from contextlib import asynccontextmanager

import pytest

from tests.support.home import eventually
from tests.support.tools import PATH, program, tool_path

ALL_CHECKS = {"2026-07-28": 152, "2025-11-25": 84}
# Over stdio the proxy is the HTTP server, and it offers no resumable streams: the suite then skips
# its three checks of them. It also answers in JSON, which leaves no SSE stream for a fourth to read.
STDIO_CHECKS = {"2026-07-28": 152, "2025-11-25": 80}


@asynccontextmanager
async def adding_token(port, token):
    """The suite cannot send a token, so this adds the header to the bytes of each request."""

    async def copy(reader, writer, edit):
        try:
            while chunk := await reader.read(1 << 16):
                writer.write(edit(chunk))
        except ConnectionError:
            pass
        finally:
            writer.close()

    async def relay(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", port)
        header = b" HTTP/1.1\r\nAuthorization: Bearer %b\r\n" % token.encode()
        await asyncio.gather(
            copy(reader, their_writer, lambda chunk: chunk.replace(b" HTTP/1.1\r\n", header, 1)),
            copy(their_reader, writer, bytes),
        )

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp"
    server.close()


async def run_suite(home, proxy, version):
    async with adding_token(proxy.base.rpartition(":")[2], await home.token()) as url:
        suite = await asyncio.create_subprocess_exec(
            *(program("conformance"), "server", "--url", url, "--suite", "all", "--spec-version", version),
            env=os.environ | {"PATH": PATH},
            cwd=home.path.parent,
            stdout=asyncio.subprocess.PIPE,
        )
        summary = (await suite.communicate())[0].decode().partition("=== SUMMARY ===")[2]
    await proxy.stop()
    assert (await home.verify())["status"] == "intact"
    outcomes = await home.outcomes()
    assert "ok" in outcomes
    assert not {"pending", "unknown"} & set(outcomes)
    return tuple(map(int, re.search(r"Total: (\d+) passed, (\d+) failed", summary).groups())), summary


@pytest.mark.parametrize("version", ALL_CHECKS)
async def test_every_check_passes_with_an_http_upstream(home, version):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = (sys.executable, "-m", "mcp_everything_server", "--port", str(port), "--log-level", "CRITICAL")
    quiet = asyncio.subprocess.DEVNULL
    home.processes.append(
        await asyncio.create_subprocess_exec(*command, cwd=tool_path("everything-server"), stderr=quiet)
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    await eventually(listening, 60)
    counts, summary = await run_suite(home, await home.serve(f"http://127.0.0.1:{port}/mcp"), version)
    assert counts == (ALL_CHECKS[version], 0), summary


@pytest.mark.parametrize("version", STDIO_CHECKS)
async def test_no_check_fails_with_a_stdio_upstream(home, version):
    command = (sys.executable, "-c", "from mcp_everything_server.server import mcp; mcp.run()")
    proxy = await home.serve("--cwd", tool_path("everything-server"), "--", *command)
    counts, summary = await run_suite(home, proxy, version)
    assert counts == (STDIO_CHECKS[version], 0), summary
