"""Every background task has an owner that awaits it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import structlog

from mcp_audit_proxy.errors import ProxyError

T = TypeVar("T")
log = structlog.get_logger()


class Tasks:
    """The background tasks of one part. A task's failure is logged and leaves the others running."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        """Run `chore` for ever, `seconds` apart. A failure is logged once until it changes or clears."""

        async def repeat() -> None:
            failure = None
            while True:
                await asyncio.sleep(seconds)
                try:
                    await chore()
                    failure = None
                except Exception as error:  # noqa: BLE001 - the next round must still run
                    if failure != str(error):
                        _report(error)
                    failure = str(error)

        self.spawn(repeat())

    async def finish(self) -> None:
        """Wait for every task, those spawned meanwhile included."""
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.finish()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report(error)


def _report(error: BaseException) -> None:
    if isinstance(error, ProxyError):
        log.error(str(error))
    else:
        log.error("a background task failed", exc_info=error)


async def until(condition: Callable[[], bool], seconds: float, every: float = 0.01) -> None:
    """Wait until `condition` holds, but no longer than `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(every)
