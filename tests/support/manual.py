"""The commands that the docs show, and a reader's terminal to type them into."""

import asyncio
import os
import re
import shlex
import sys
from asyncio.subprocess import PIPE

from tests.support.home import COMMAND, Proxy
from tests.support.tools import PATH, ROOT

PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def shell_lines(page):
    blocks = [
        text for kind, text in _FENCE.findall(PAGES[page].read_text()) if re.fullmatch("(ba|z)?sh|shell|console", kind)
    ]
    lines = [line.strip() for line in "".join(blocks).replace("\\\n", "").splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def code_spans(page):
    return re.findall(r"`([^`\n]+)`", _FENCE.sub("", PAGES[page].read_text()).replace("\\|", "|"))


class Terminal:
    """Each line gets a bash of its own, with the variables and the working folder that the last one left."""

    def __init__(self, home):
        self.home, self.top = home, home.path.parent
        self.folder, self.user, self.programs = (self.top / name for name in ("work", "user", "bin"))
        for folder in (self.folder, self.user, self.programs):
            folder.mkdir()
        # Nothing else is inherited, so that no variable leads `install` to a real client's files.
        kept = {name: value for name, value in home.environment.items() if name.startswith(("MCP_AUDIT_", "PYTHON"))}
        own = {"HOME": self.user, "PWD": self.folder, "PATH": f"{self.programs}{os.pathsep}{PATH}", "MCP_AUDIT_PORT": 0}
        self.variables = kept | {name: str(value) for name, value in own.items()}
        self.proxy = None
        self.provide("mcp-audit-proxy", f'exec {shlex.join(COMMAND)} "$@"')
        visit = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"
        self.variables["BROWSER"] = self.provide("browser", f'{shlex.join([sys.executable, "-c", visit])} "$1" &')
        self.provide(
            "npx", '[ "$1 $2" = "-y @modelcontextprotocol/server-filesystem" ] && exec mcp-server-filesystem "$3"'
        )

    def provide(self, name, script):
        (path := self.programs / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    async def _bash(self, script, stderr):
        assert set(re.findall(r"://(?:[^/@\s]*@)?([^/:\s]+)", script)) <= {"127.0.0.1"}, f"no stand-in: {script}"
        options = {"env": self.variables, "cwd": self.variables["PWD"], "stdin": PIPE, "stdout": PIPE, "stderr": stderr}
        self.home.processes.append(process := await asyncio.create_subprocess_exec("bash", "-euc", script, **options))
        return process

    async def run(self, line):
        """Return what it prints. Any question is answered with yes."""
        state = self.top / "variables"
        # `export NAME=$(command)` succeeds whatever the command does; a plain assignment does not.
        strict = re.sub(r"^export (?=\w+=)", "", line)
        process = await self._bash(f"set -ao pipefail\n{strict}\nenv -0 > {shlex.quote(str(state))}", PIPE)
        out, err = await process.communicate(b"y\n")
        assert process.returncode == 0, f"{line}\n{out.decode()}{err.decode()}"
        self.variables = dict(one.split("=", 1) for one in state.read_text().split("\0") if one)
        return out.decode()

    async def serve(self, line):
        """Leave it running in place of the last one, as if in another terminal."""
        await self.stop()
        with (log := self.top / f"serve-{os.urandom(4).hex()}.log").open("wb") as stderr:
            process = await self._bash(f"exec {line}", stderr)
        printed = await process.stdout.readline()
        assert printed, f"{line}\n{log.read_text()}"
        self.proxy = Proxy(self.home, process, printed.split()[0].decode(), log)
        self.variables["MCP_AUDIT_URL"] = self.proxy.url

    async def stop(self):
        assert not self.proxy or await self.proxy.stop() == 0
        self.proxy = None
