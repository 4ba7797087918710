"""A data folder, and the real commands and proxies that use it."""

import asyncio
import json
import os
import shutil
import signal
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass

import apsw
import psutil

from mcp_audit_proxy.settings import Settings
from tests.support.client import Client
from tests.support.postgres import run_sql
from tests.support.tools import PATH, ROOT

MEMORY_TOOLS = 13
COMMAND = [sys.executable, "-m", "mcp_audit_proxy"]
STDIO_SERVER = [sys.executable, str(ROOT / "tests/support/stdio_server.py")]


def stdio_entry(*flags, **more):
    return {"command": STDIO_SERVER[0], "args": [*STDIO_SERVER[1:], *flags], **more}


def stdio_table(name, more=""):
    return (
        f"[upstreams.{name}]\ncommand = {json.dumps(STDIO_SERVER[0])}\nargs = {json.dumps(STDIO_SERVER[1:])}\n{more}\n"
    )


async def eventually(check, seconds=15):
    """Return the first true value of `check`, which may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while True:
        value = check()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.05)


@dataclass
class Ran:
    status: int
    out: str
    err: str

    def objects(self):
        return [json.loads(line) for line in self.out.split("\n") if line]


class Home:
    def __init__(self, path, database_url=None, schema=None):
        """With `database_url`, it is a replica's folder, and has yet to be given keys."""
        self.path = path
        self.database_url = database_url
        self.schema = schema or f"test_{os.urandom(6).hex()}"
        self.command = COMMAND
        self.processes = []
        self.clients = []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MCP_AUDIT_")}
        self.environment = inherited | {"MCP_AUDIT_HOME": str(path), "PATH": PATH}
        self.environment["MCP_AUDIT_MEMORY_EMBEDDINGS"] = "off"
        if database_url:
            self.use_postgres(database_url)

    def use_postgres(self, database_url):
        self.database_url = database_url
        self.environment |= {"MCP_AUDIT_DATABASE_URL": database_url, "MCP_AUDIT_DATABASE_SCHEMA": self.schema}

    @property
    def settings(self):
        return Settings(home=self.path, database_url=self.database_url, database_schema=self.schema)

    def replica(self, name):
        """Another machine's folder for the same store, with a copy of the keys. Its processes end with ours."""
        other = Home(self.path.with_name(name), self.database_url, self.schema)
        other.processes, other.clients = self.processes, self.clients
        other.environment = self.environment | {"MCP_AUDIT_HOME": str(other.path)}
        other.take_keys(self)
        return other

    def take_keys(self, other):
        shutil.copytree(other.path / "keys", self.path / "keys", dirs_exist_ok=True)

    async def spawn(self, *arguments, env=None, **options):
        pipe = asyncio.subprocess.PIPE
        options = {"stdin": pipe, "stdout": pipe, "stderr": pipe, "limit": 1 << 26} | options
        process = await asyncio.create_subprocess_exec(
            *self.command, *map(str, arguments), env=self.environment | (env or {}), **options
        )
        self.processes.append(process)
        return process

    async def run(self, *arguments, status=0, env=None, stdin=b"", **options):
        process = await self.spawn(*arguments, env=env, **options)
        out, err = await process.communicate(stdin)
        ran = Ran(process.returncode, out.decode(), err.decode())
        assert "Traceback" not in ran.err, ran.err
        assert status is None or ran.status == status, ran
        return ran

    async def token(self, namespace="alice", *options):
        return (await self.run("token", "create", namespace, *options)).out.strip()

    async def calls(self, *options):
        return (await self.run("log", "--json", "--limit", "0", *options)).objects()

    async def outcomes(self, *options):
        return [call["outcome"] for call in await self.calls(*options)]

    async def has_outcomes(self, *expected, seconds=15):
        async def matches():
            return await self.outcomes() == list(expected)

        return await eventually(matches, seconds)

    async def records(self, call_id):
        return (await self.run("show", call_id, "--reveal", "--json")).objects()[0]["records"]

    async def verify(self, *options, status=0):
        return (await self.run("verify", "--json", *options, status=status)).objects()[0]

    def sql(self, query, *params, file="audit.db"):
        if self.database_url:
            return run_sql(self.database_url, query, *params, schema=self.schema)
        with closing(apsw.Connection(str(self.path / file))) as database:
            database.set_busy_timeout(5000)
            return database.execute(query, params).fetchall()

    def leaves(self, kind=None):
        leaves = [json.loads(leaf) for (leaf,) in self.sql("SELECT leaf FROM records ORDER BY idx")]
        return [leaf for leaf in leaves if kind in (None, leaf["kind"])]

    def bytes_on_disk(self):
        found = [file.read_bytes() for file in self.path.rglob("*") if file.is_file()]
        query = "SELECT tablename FROM pg_tables WHERE schemaname = ?"
        for (table,) in self.sql(query, self.schema) if self.database_url else ():
            found += [repr(self.sql(f"SELECT * FROM {table}")).encode()]
        return b"".join(found)

    async def serve(self, *arguments, **options):
        return await self.start("serve", "--port", "0", *arguments, **options)

    async def start(self, *arguments, env=None, **options):
        log = self.path.parent / f"serve-{self.path.name}-{os.urandom(4).hex()}.log"
        with log.open("wb") as stderr:
            process = await self.spawn(*arguments, env=env, stderr=stderr, **options)
        line = await process.stdout.readline()
        assert line, log.read_text()
        return Proxy(self, process, line.split()[0].decode(), log)

    async def serve_stdio(self, *options, flags=(), env=None):
        return await self.serve(*options, "--", *STDIO_SERVER, *flags, env=env)

    def write_config(self, servers):
        (path := self.path.parent / "servers.json").write_text(json.dumps({"mcpServers": servers}))
        return path

    async def serve_config(self, servers, *options, env=None):
        return await self.serve("--config", self.write_config(servers), *options, env=env)

    def write_toml(self, text):
        (path := self.path.parent / "audit.toml").write_text(text)
        return path

    async def serve_toml(self, text, *options):
        return await self.serve("--config", self.write_toml(text), *options)

    async def close(self):
        for client in self.clients:
            await client.close()
        for process in self.processes:
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if process.returncode is None:
                    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                        with suppress(psutil.NoSuchProcess):
                            member.kill()
            await process.communicate()
        for log in self.path.parent.glob("serve-*.log"):
            assert "Traceback" not in log.read_text(), log.read_text()


class Proxy:
    def __init__(self, home, process, url, log):
        self.home = home
        self.process = process
        self.url = url
        self.base = url.removesuffix("/mcp")
        self.log = log

    def bare_client(self, token, path="/mcp", **options):
        self.home.clients.append(client := Client(self.base + path, token, **options))
        return client

    async def client(self, namespace="alice", path="/mcp", *, token=None, capabilities=None, **options):
        """A client that is ready to call: initialized, unless it is modern."""
        client = self.bare_client(token or await self.home.token(namespace), path, **options)
        if not client.modern:
            await client.initialize(capabilities or {})
        return client

    def children(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if child.status() != psutil.STATUS_ZOMBIE else []
        return found

    async def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return await self.process.wait()
