"""What this process has counted of its calls. No text that a caller chose becomes a label."""

from collections import Counter, defaultdict
from typing import NamedTuple

from mcp_audit_proxy.histogram import Histogram

OTHER = "_OTHER"
# An upstream may list new tools without end.
_MAX_TOOLS = 500


class Labels(NamedTuple):
    upstream: str
    method: str
    tool: str


class Series:
    __slots__ = ("durations", "labels", "outcomes")

    def __init__(self, labels: Labels, durations: Histogram) -> None:
        self.labels = labels
        self.outcomes: dict[str, int] = defaultdict(int)
        self.durations = durations
        """Shared by all of one upstream's."""


class Meter:
    def __init__(self) -> None:
        self.series: dict[Labels, Series] = {}
        self.durations: dict[str, Histogram] = defaultdict(Histogram)
        self.unrecorded: Counter[str] = Counter(request=0, result=0)

    def series_of(self, labels: Labels) -> Series:
        if labels.tool and labels not in self.series and len(self.series) >= _MAX_TOOLS:
            labels = labels._replace(tool=OTHER)
        return self.series.setdefault(labels, Series(labels, self.durations[labels.upstream]))
