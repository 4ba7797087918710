"""The geometry of the overview's charts, in a box 100 high with one unit for each part of the period."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from mcp_audit_proxy.evidence.overview import Part
from mcp_audit_proxy.times import as_datetime


class Scale(NamedTuple):
    top: float

    @classmethod
    def over(cls, values: Sequence[float | None], least: float) -> "Scale":
        """Its top and its middle are round numbers."""
        most = max([least, *filter(None, values)])
        power = 10.0 ** math.floor(math.log10(most))
        return cls(next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= most))

    def height(self, value: float) -> float:
        """Something that happened is never too thin to see."""
        return round(max(100 * value / self.top, 1), 2) if value else 0

    def path(self, values: Sequence[float | None]) -> str:
        """A line with gaps where there is no value. A lone value is a dot."""
        points = [value and f"{place + 0.5} {100 - self.height(value):g}" for place, value in enumerate(values)]
        return "".join(f"M{'L'.join(map(str, run))}h0" for present, run in groupby(points, bool) if present)


def ticks(parts: Sequence[Part]) -> list[str]:
    """Evenly spaced labels, each for the start of its share of the width."""
    began, length = parts[0].since_us, parts[-1].until_us - parts[0].since_us
    form = "%H:%M" if length <= 86_400e6 else "%b %d"
    count = 7 if len(parts) % 7 == 0 else 6
    return [as_datetime(began + length * n // count).strftime(form) for n in range(count)]
