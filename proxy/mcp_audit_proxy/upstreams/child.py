"""A stdio server as a child process. It sees only its own environment, and dies with its process group."""

import asyncio
import os
import shutil
import signal
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

import structlog

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.protocol import splice
from mcp_audit_proxy.protocol.lines import LineSplitter, Overlong
from mcp_audit_proxy.settings import NAMESPACE_VARIABLE, UpstreamSettings
from mcp_audit_proxy.upstreams import template
from mcp_audit_proxy.upstreams.base import Failure
from mcp_audit_proxy.upstreams.channel import Receiver

log = structlog.get_logger()

_GRACE_SECONDS = 2.0
_MAX_LOG_LINE_BYTES = 8192
_FRAMES_PER_WRITE = 10
_BASIC_VARIABLES = frozenset(
    {
        *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
        # Where to find certificates, without which `npx` and `uvx` fail behind a company's proxy.
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
        *("APPDATA", "LOCALAPPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "PATHEXT", "PROGRAMFILES"),
        *("PROCESSOR_ARCHITECTURE", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "USERNAME", "USERPROFILE"),
    }
)


def minimal_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name in _BASIC_VARIABLES}


class Launcher:
    """Starts children of one upstream."""

    def __init__(
        self, name: str, settings: UpstreamSettings, inherited: Mapping[str, str], max_frame_bytes: int, *, candid: bool
    ) -> None:
        """`candid` tells the client why a child failed, for a client that is the operator's own."""
        self._name = name
        self._candid = candid
        self._settings = settings
        self._inherited = inherited
        self._limit = max_frame_bytes

    def obstacle(self) -> ProxyError | None:
        """What can be seen, before any namespace is known, to keep every child from starting."""
        command, cwd = self._settings.command, self._settings.cwd
        if cwd and template.PLACEHOLDER not in cwd and not Path(cwd).is_dir():
            return ProxyError(f"there is no folder {cwd} to run in")
        if template.PLACEHOLDER not in f"{command}{cwd}" and not self.find_program():
            return ProxyError(f'the command "{command}" was not found', "install it, or give its full path")
        return None

    def find_program(self, namespace: str = "") -> str | None:
        command = template.fill(self._settings.command or "", namespace)
        if Path(command).name != command:
            folder = template.fill(self._settings.cwd or ".", namespace)
            places = [str(Path(folder, command).absolute()), str(Path(command).absolute())]
        else:
            places = [command]
        search = self._settings.env.get("PATH") or self._inherited.get("PATH")
        found = next(filter(None, (shutil.which(place, path=search) for place in places)), None)
        return found and str(Path(found).absolute())

    async def __call__(self, namespace: str, receiver: Receiver) -> "Child":
        settings = self._settings
        environment = {name: template.fill(value, namespace) for name, value in settings.env.items()}
        environment |= {} if settings.send_namespace == "off" else {NAMESPACE_VARIABLE: namespace}
        cwd = settings.cwd and template.fill(settings.cwd, namespace)
        try:
            if cwd and cwd != settings.cwd:
                Path(cwd).mkdir(mode=0o700, parents=True, exist_ok=True)
            if not (program := self.find_program(namespace)):
                raise FileNotFoundError(f'the command "{settings.command}" was not found')
            _, child = await asyncio.get_running_loop().subprocess_exec(
                lambda: Child(self._name, receiver, self._limit, candid=self._candid),
                program,
                *(template.fill(argument, namespace) for argument in settings.args),
                env={**self._inherited, **environment},
                cwd=cwd,
                start_new_session=True,
            )
        except OSError as error:
            log.error("cannot start", upstream=self._name, reason=str(error))
            why = f": {error}" if self._candid else "; see the proxy's log"
            raise Failure(f'upstream "{self._name}" could not be started{why}', ran=False) from None
        return child


class Child(asyncio.SubprocessProtocol):
    def __init__(self, name: str, receiver: Receiver, max_frame_bytes: int, *, candid: bool) -> None:
        self._last_words: deque[str] = deque(maxlen=5 if candid else 0)
        self._name = name
        self._receiver = receiver
        self._stdout = LineSplitter(max_frame_bytes)
        self._stderr = LineSplitter(_MAX_LOG_LINE_BYTES)
        self._exited = asyncio.Event()
        self._reported = False
        self._unsent: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._pid = self._process.get_pid()
        log.debug("child started", upstream=self._name, pid=self._pid)

    def write(self, frame: bytes) -> None:
        # One commit frees many calls at once. They share writes, and the child begins while the rest are made ready.
        (unsent := self._unsent).append(splice.one_line(frame))
        if len(unsent) == 1:
            asyncio.get_running_loop().call_soon(self._flush)
        elif len(unsent) == _FRAMES_PER_WRITE:
            self._flush()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and not self._stdin.is_closing():
            self._stdin.write(b"\n".join([*unsent, b""]))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            for line in self._stdout.feed(data):
                self._receiver.line_received(line)
        else:
            self._log_stderr(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.pipe_data_received(1, b"\n")
            self._report_soon()
        elif fd == 2:
            self._log_stderr(b"\n")

    def process_exited(self) -> None:
        self._exited.set()
        self._report_soon()

    async def close(self) -> None:
        """Close its stdin, then TERM, then KILL."""
        try:
            self._flush()
            self._stdin.close()
            if not await self._exits():
                self._signal("SIGTERM")
                await self._exits()
        finally:
            # Also after a clean exit, for whatever it left running.
            self._signal("SIGKILL")
        await self._exits()
        self._process.close()

    def _log_stderr(self, data: bytes) -> None:
        for line in self._stderr.feed(data):
            if not isinstance(line, Overlong):
                log.info("stderr", upstream=self._name, line=(text := line.decode(errors="replace")))
                self._last_words.append(text.strip()[:300])
            elif line.complete:
                log.info(
                    "stderr", upstream=self._name, line=line.ends.replace(b"\0", b" ... ").decode(errors="replace")
                )

    def _report_soon(self) -> None:
        # The exit and the end of its output come in either order, and the last lines may be answers.
        asyncio.get_running_loop().call_later(0.05, self._report)

    def _report(self) -> None:
        if not self._reported:
            self._reported = True
            status = self._process.get_returncode()
            reason = "closed its output" if status is None else f"exited with status {status}"
            self._receiver.channel_closed(f"{reason}: {' / '.join(self._last_words)}" if self._last_words else reason)

    async def _exits(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), _GRACE_SECONDS)
        return self._exited.is_set()

    def _signal(self, name: str) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if os.name == "posix":
                os.killpg(self._pid, getattr(signal, name))
            else:
                self._process.kill()
