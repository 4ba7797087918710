"""What a running proxy does on a schedule, beside calls and never in their way: anchors and retention."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import structlog

from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence import retention
from mcp_audit_proxy.ledger.leases import lease
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.tasks import Tasks

if TYPE_CHECKING:
    from mcp_audit_proxy.evidence.anchors import Anchored, Anchors

logger = structlog.get_logger()

_LOOK_SECONDS, _RETRY_SECONDS = 10, 60
_RETENTION_SECONDS = 86_400
# What goes into a locked bucket cannot be deleted, so callers may not fill it.
_ON_REQUEST_SECONDS = 60


class Duties:
    def __init__(self, log: Log, settings: Settings) -> None:
        self._log = log
        self._settings = settings
        self._anchors: Anchors | None = None
        self._tasks = Tasks()
        self._requested_at = float("-inf")
        self.troubles: dict[str, str] = {}
        """Why each anchor or duty last failed in this process."""
        if settings.anchors.configured:
            from mcp_audit_proxy.evidence import anchors

            self._anchors = anchors.Anchors(log, settings.anchors)

    @property
    def anchor_names(self) -> list[str]:
        return [one.name for one in self._anchors.targets] if self._anchors else []

    def start(self) -> None:
        if (days := self._settings.retention_days) and days < retention.SIX_MONTHS:
            logger.warning(f"retention_days is {days:g}: {retention.TOO_SHORT}")
        if self._anchors:
            self._tasks.spawn(self._repeat("anchors", self._settings.anchors.every_seconds, self._anchor))
        if self._settings.retention_days:
            self._tasks.spawn(self._repeat("retention", _RETENTION_SECONDS, self._retain))

    async def close(self) -> None:
        await self._tasks.cancel()

    async def archive_on_request(self) -> "Anchored | None":
        if not self._anchors or not (bucket := self._anchors.bucket):
            return None
        from mcp_audit_proxy.evidence.anchors import Anchored

        if time.monotonic() - self._requested_at < _ON_REQUEST_SECONDS:
            return Anchored(bucket.name, error=self.troubles.get(bucket.name))
        self._requested_at = time.monotonic()
        [done] = await self._anchors.run_when_free([bucket])
        self._note(done.to, done.error)
        return done

    async def _repeat(self, name: str, every_seconds: float, duty: Callable[[], Awaitable[bool]]) -> None:
        while True:
            try:
                fine = await duty()
                self._note(name, None)
            except Exception as error:  # noqa: BLE001 - the next round must still run
                fine = False
                self._note(name, str(error) if isinstance(error, ProxyError) else repr(error))
            await asyncio.sleep(min(every_seconds / 4, _LOOK_SECONDS) if fine else min(every_seconds, _RETRY_SECONDS))

    async def _anchor(self) -> bool:
        assert self._anchors
        if await self._anchors.due():
            async with lease(self._log, "anchors") as ours:
                results = await self._anchors.run(await self._anchors.due()) if ours else []
            for done in results:
                self._note(done.to, done.error)
            return not any(done.error for done in results)
        # Another replica may have done what this one could not.
        self.troubles = {name: why for name, why in self.troubles.items() if name == "retention"}
        return True

    async def _retain(self) -> bool:
        if await self._retention_is_due():
            async with lease(self._log, "retention") as ours:
                if ours and await self._retention_is_due():
                    await retention.apply_retention(
                        self._log, self._settings.retention_days or 0, {"actor": "retention_days"}
                    )
        return True

    async def _retention_is_due(self) -> bool:
        last = await retention.last_retention(self._log)
        before = time.time() - (self._settings.retention_days or 0) * 86_400
        return not last or before - last["before"] / 1e6 >= _RETENTION_SECONDS

    def _note(self, name: str, trouble: str | None) -> None:
        if trouble and trouble != self.troubles.get(name):
            logger.error("a scheduled duty failed", duty=name, reason=trouble)
        self.troubles = (
            {**self.troubles, name: trouble} if trouble else {n: t for n, t in self.troubles.items() if n != name}
        )
