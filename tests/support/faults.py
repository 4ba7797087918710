"""Runs the real commands with one fault at a chosen step. A fork server makes each run take a few milliseconds.

A step is a moment after which the disk or the database would hold something else: the first and third write
to a file of SQLite's since its last sync, and just before and after each sync, rename and statement that
may write to PostgreSQL.
"""

import asyncio
import errno
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import apsw
import asyncpg

import mcp_audit_proxy.store.postgres  # noqa: F401
from mcp_audit_proxy import cli
from tests.support.home import Ran

_STRUCK = "[a fault was injected]"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__])

# The fork server imports this module, and so has the commands ready.
for _name in ("wrap", "verify", "export", "memory", "erase", "key", "token", "log"):
    cli.cli.get_command(None, _name)


def _inject(how, at):
    steps = itertools.count()

    def step(error):
        if next(steps) == at:
            os.write(2, _STRUCK.encode())
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise error()

    @contextmanager
    def around(error):
        step(error)
        yield
        step(error)

    class File(apsw.VFSFile):
        writes = 0

        def xWrite(self, data, offset):
            self.writes += 1
            if self.writes in (1, 3):
                step(apsw.FullError)
            super().xWrite(data, offset)

        def xSync(self, flags):
            self.writes = 0
            with around(apsw.IOError):
                super().xSync(flags)

    class Files(apsw.VFS):
        def xOpen(self, name, flags):
            return File("unix", name, flags)

    def on_postgres(method):
        async def faulty(connection, *arguments, **options):
            reads = arguments[0].lstrip().startswith("SELECT")
            with nullcontext() if reads else around(lambda: connection.terminate() or ConnectionResetError()):
                return await method(connection, *arguments, **options)

        return faulty

    for name in ("fsync", "replace"):
        setattr(os, name, around(lambda: OSError(errno.EIO, os.strerror(errno.EIO)))(getattr(os, name)))
    for name in ("execute", "fetch"):
        setattr(asyncpg.Connection, name, on_postgres(getattr(asyncpg.Connection, name)))
    sys.unraisablehook = lambda _: None
    return Files("faulty", "unix", makedefault=True)


def _command(arguments, environment, folder, fault):
    os.environ.clear()
    os.environ.update(environment)
    for number, name in enumerate(("in", "out", "err")):
        os.dup2(os.open(folder / name, os.O_RDWR | os.O_CREAT), number)
    sys.stdin, sys.argv[1:] = os.fdopen(0), arguments
    _kept = fault and _inject(*fault)
    cli.main()


async def run(home, *arguments, fault=None, stdin=b""):
    """With a fault, which is "kill" or "fail" and a step, it returns None if the command has no such step."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("in").write_bytes(stdin)
        process = _FORKS.Process(target=_command, args=(list(map(str, arguments)), home.environment, folder, fault))
        process.start()
        await asyncio.to_thread(process.join, 60)
        process.kill()
        ran = Ran(process.exitcode, (folder / "out").read_text(), (folder / "err").read_text())
    assert ran.status is not None, f"it hung: {fault} {ran}"
    assert "Traceback" not in ran.err, (fault, ran.err)
    assert _STRUCK in ran.err or ran.status == 0, ran
    return None if fault and _STRUCK not in ran.err else ran
