"""`/metrics`, in Prometheus's text format. What is counted is counted elsewhere, and only read here."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from mcp_audit_proxy import __version__
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence.duties import Duties
from mcp_audit_proxy.evidence.status import AnchorLag, anchor_lags
from mcp_audit_proxy.gateway.gateway import Gateway
from mcp_audit_proxy.gateway.meter import Labels
from mcp_audit_proxy.histogram import BOUNDS_SECONDS, Histogram
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.store import index
from mcp_audit_proxy.upstreams.base import Upstream

_PREFIX = "mcp_audit_"
# The rest is wanted most when the store does not answer.
_STORE_SECONDS = 2


class Metrics:
    def __init__(
        self, log: Log, gateway: Gateway, duties: Duties, upstreams: Callable[[], Mapping[Upstream, bool]]
    ) -> None:
        """`upstreams` says of each whether it is up."""
        self._log = log
        self._gateway = gateway
        self._duties = duties
        self._upstreams = upstreams
        self._size: int | None = None
        self._lags: list[AnchorLag] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    async def text(self) -> bytes:
        with suppress(ProxyError, TimeoutError):
            async with asyncio.timeout(_STORE_SECONDS):
                _, self._size = await index.extent(self._log.database)
                if names := self._duties.anchor_names:
                    lags = await anchor_lags(self._log, self._size, self._duties.troubles, names)
                    self._lags = [one for one in lags if one.to in names]
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield _gauge("build_info", "Always 1.", {(__version__,): 1}, "version")
        yield from self._of_calls()
        yield from self._of_the_log()
        upstreams = self._upstreams()
        up = {(one.name,): is_up for one, is_up in upstreams.items()}
        yield _gauge("upstream_up", "0 if the last try to reach it failed.", up, "upstream")
        yield _gauge("children", "Running children.", {(one.name,): one.children for one in upstreams}, "upstream")

    def _of_calls(self) -> Iterator[Metric]:
        journal = self._gateway.journal
        meter = journal.meter
        calls = {(*labels, outcome): n for labels, one in meter.series.items() for outcome, n in one.outcomes.items()}
        yield _counter("calls", "Recorded calls, by their first outcome.", calls, *Labels._fields, "outcome")
        durations = {(name,): one for name, one in meter.durations.items()}
        yield _histogram("call_duration_seconds", "From a call's arrival to its outcome.", durations, "upstream")
        yield _gauge("calls_in_flight", "Calls without an outcome yet.", {(): len(journal.open_calls)})
        refused = {(reason,): count for reason, count in self._gateway.tally.totals.items()}
        yield _counter("turned_away", "Requests that were counted, and not recorded.", refused, "reason")
        unrecorded = {(kind,): count for kind, count in meter.unrecorded.items()}
        yield _counter(
            "unrecorded", "Requests refused, and results withheld, for want of a record.", unrecorded, "kind"
        )

    def _of_the_log(self) -> Iterator[Metric]:
        ledger, lags = self._log.ledger, self._lags
        yield _gauge("recording", "0 while new calls cannot be recorded.", {(): ledger.problem is None})
        yield _histogram("commit_duration_seconds", "To sign and sync one group of records.", {(): ledger.commits})
        yield _gauge("queued_records", "Records that wait for a commit.", {(): ledger.queued_records})
        yield _gauge("log_records", "Records in the log, of all replicas.", {(): self._size})
        yield _gauge("free_disk_bytes", "Room left beside the SQLite store.", {(): self._log.database.free_bytes()})
        for name, meaning, values in (
            ("anchor_lag_records", "Records that it does not cover yet.", [one.records_behind for one in lags]),
            ("anchor_age_seconds", "Since it was last written.", [one.seconds_ago for one in lags]),
            ("anchor_failing", "1 if the last try failed.", [bool(one.trouble) for one in lags]),
        ):
            yield _gauge(name, meaning, dict(zip([(one.to,) for one in lags], values, strict=True)), "anchor")


def _gauge(name: str, meaning: str, values: Mapping[Any, float | None], *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(_PREFIX + name, meaning, labels=labels), values.items())


def _counter(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> Metric:
    return _filled(CounterMetricFamily(_PREFIX + name, meaning, labels=labels), values.items())


def _filled(
    family: GaugeMetricFamily | CounterMetricFamily, values: Iterable[tuple[Sequence[str], float | None]]
) -> Metric:
    for labels, value in values:
        if value is not None:
            family.add_metric(labels, value)
    return family


def _histogram(name: str, meaning: str, values: Mapping[Any, Histogram], *labels: str) -> Metric:
    family = HistogramMetricFamily(_PREFIX + name, meaning, labels=labels)
    bounds = [*(str(float(bound)) for bound in BOUNDS_SECONDS), "+Inf"]
    for key, one in values.items():
        family.add_metric(key, list(zip(bounds, accumulate(one.counts), strict=True)), one.total_seconds)
    return family
