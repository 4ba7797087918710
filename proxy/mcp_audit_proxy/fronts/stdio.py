"""The stdio front. Stdout carries frames and nothing else.

Threads do the reading and writing, since the standard streams may be files or consoles, which no event loop can watch.
"""

import asyncio
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from mcp_audit_proxy.fronts.line import Line, Peer
from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import INTERNAL_ERROR, Refusal
from mcp_audit_proxy.protocol.lines import LineSplitter, Overlong
from mcp_audit_proxy.tasks import until

_CHUNK_BYTES = 1 << 16
# With more than this waiting for the client to read it, upstreams are made to wait.
_MAX_UNWRITTEN_BYTES = 8 << 20


def _lines(max_frame_bytes: int) -> Iterator[list[bytes | Overlong]]:
    """Those that have arrived together."""
    splitter = LineSplitter(max_frame_bytes)
    with suppress(OSError, AttributeError):
        # A parent may hand down a pipe that does not block.
        for stream in (0, 1):
            os.set_blocking(stream, True)
    with suppress(OSError):
        while chunk := os.read(0, _CHUNK_BYTES):
            yield splitter.feed(chunk)
    yield splitter.feed(b"\n")


def _write(*batch: bytes) -> None:
    rest = memoryview(b"\n".join([*(splice.one_line(frame.strip()) for frame in batch), b""]))
    while rest:
        rest = rest[os.write(1, rest) :]


def answer_with_failure(reason: str) -> None:
    """Give `reason` as the error of every request until stdin ends, since desktop clients hide stderr."""
    for line in chain.from_iterable(_lines(1 << 20)):
        with suppress(Refusal):
            if isinstance(line, bytes) and (frame := frames.parse(line)).method and frame.id is not None:
                _write(frames.error_frame(frame.raw_id, INTERNAL_ERROR, reason))


class StdioFront:
    def __init__(self, peer: Peer, max_frame_bytes: int) -> None:
        self._limit = max_frame_bytes
        self._loop = asyncio.get_running_loop()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._queued_bytes = self._written_bytes = 0
        self._input_ended = asyncio.Event()
        self._output_ended = False
        self.line = Line(peer, self._deliver)

    async def run(self, stop: asyncio.Event, patience_seconds: float) -> None:
        """Serve until stdin ends and what was asked has been answered, or until `stop`."""
        for work in (self._read_all, self._write_all):
            threading.Thread(target=work, daemon=True).start()
        waits = [asyncio.create_task(event.wait()) for event in (stop, self._input_ended)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        await until(lambda: stop.is_set() or self._output_ended or not self.line.busy, patience_seconds)

    async def close(self) -> None:
        await until(lambda: not self.line.busy, 0.5)
        await self.line.close()
        await until(lambda: self._written_bytes == self._queued_bytes, 5)

    async def _deliver(self, frame: bytes) -> None:
        while self._queued_bytes - self._written_bytes > _MAX_UNWRITTEN_BYTES:
            await asyncio.sleep(0.005)
        self._queued_bytes += len(frame)
        self._outbox.put(frame)

    def _read_all(self) -> None:
        for lines in filter(None, _lines(self._limit)):
            self._on_loop(self._receive, lines)
        self._on_loop(self._input_ended.set)

    def _receive(self, lines: list[bytes | Overlong]) -> None:
        for line in lines:
            if not isinstance(line, Overlong):
                if not line.isspace():
                    self.line.receive(line)
            elif line.complete:
                refusal = frames.too_large(self._limit)
                refusal.raw_id = frames.outer_id(line.ends) or b"null"
                self.line.refuse(refusal, self._limit + 1)

    def _write_all(self) -> None:
        while True:
            batch = [self._outbox.get(), *(self._outbox.get() for _ in range(self._outbox.qsize()))]
            try:
                _write(*batch)
            except OSError:
                self._output_ended = True
                self._on_loop(self._input_ended.set)
            self._written_bytes += sum(map(len, batch))

    def _on_loop(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)
