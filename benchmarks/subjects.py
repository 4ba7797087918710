"""Starts what is measured, on loopback and with default settings."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.postgres import Postgres, free_port

ROOT = Path(__file__).parent.parent
OURS = [sys.executable, "-m", "mcp_audit_proxy"]
ECHO = [sys.executable, str(ROOT / "benchmarks" / "echo.py")]
PYPI_PROXY = str(ROOT / ".tools/sdk1/bin/mcp-proxy")


@dataclass
class Subject:
    port: int
    process: psutil.Process
    ready_seconds: float
    token: str = ""
    environment: dict[str, str] | None = None

    def resident_mb(self) -> float:
        return self.process.memory_info().rss / 1e6


@contextmanager
def started(command: list[str], port: int, environment: dict[str, str] | None = None) -> Iterator[Subject]:
    begun, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(command, env=environment, cwd=ROOT, stdin=quiet, stdout=quiet, stderr=quiet)
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None or time.perf_counter() - begun > 60:
                raise RuntimeError(f"did not start: {' '.join(command)}")
            time.sleep(0.005)
        yield Subject(port, psutil.Process(process.pid), time.perf_counter() - begun)
    finally:
        process.terminate()
        process.wait()


@contextmanager
def data_folder() -> Iterator[dict[str, str]]:
    """An environment whose store is on the checkout's disk: /tmp may be memory, where a sync is free."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as home:
        ours = {"MCP_AUDIT_HOME": home, "MCP_AUDIT_MEMORY_EMBEDDINGS": "off"}
        yield {name: value for name, value in os.environ.items() if "MCP_AUDIT" not in name} | ours


def cli(environment: dict[str, str], *arguments: str) -> str:
    return subprocess.run([*OURS, *arguments], env=environment, capture_output=True, text=True, check=True).stdout


@contextmanager
def postgres_store() -> Iterator[dict[str, str]]:
    """The variables for a new store on a PostgreSQL server of its own, with default settings, on the same disk."""
    with data_folder() as environment, Postgres(parent=ROOT / "build") as server:
        store = {"MCP_AUDIT_DATABASE_URL": server.url, "MCP_AUDIT_KEYS_DIR": environment["MCP_AUDIT_HOME"]}
        cli(environment | store, "key", "generate")
        yield store


def measured(environment: dict[str, str], *arguments: str) -> tuple[float, float]:
    """A command's seconds, and the most MB that it had resident."""
    began, quiet, peak = time.perf_counter(), subprocess.DEVNULL, 0
    with psutil.Popen([*OURS, *arguments], env=environment, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        raise RuntimeError(f"failed: {' '.join(arguments)}")
    return time.perf_counter() - began, peak / 1e6


def timed(environment: dict[str, str], *arguments: str) -> float:
    return measured(environment, *arguments)[0]


@contextmanager
def ours(target: list[str], *options: str, variables: dict[str, str] | None = None) -> Iterator[Subject]:
    with data_folder() as environment:
        environment |= variables or {}
        token, port = cli(environment, "token", "create", "benchmark").strip(), free_port()
        with started([*OURS, "serve", "--port", str(port), *options, "--", *target], port, environment) as subject:
            subject.token, subject.environment = token, environment
            yield subject


def npm_proxy(target: list[str]):
    port = free_port()
    return started(
        [
            str(ROOT / ".tools/npm/node_modules/.bin/mcp-proxy"),
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--",
            *target,
        ],
        port,
    )


def pypi_proxy(target: list[str]):
    port = free_port()
    return started([PYPI_PROXY, "--host", "127.0.0.1", "--port", str(port), "--log-level", "ERROR", *target], port)


def fastmcp(target: list[str]):
    port, script = free_port(), str(ROOT / "benchmarks/fastmcp_proxy.py")
    environment = os.environ | {"FASTMCP_CHECK_FOR_UPDATES": "off"}
    return started([str(ROOT / ".tools/fastmcp/bin/python"), script, str(port), *target], port, environment)


def bare(target: list[str]):
    port = free_port()
    return started([sys.executable, "-m", "benchmarks.bare", str(port), *target], port)


@contextmanager
def http_echo(port: int = 0) -> Iterator[list[str]]:
    port = port or free_port()
    with started([sys.executable, "-m", "benchmarks.echo", str(port)], port):
        yield [f"http://127.0.0.1:{port}/mcp"]
