"""Times as people type them: a span such as `90d`, or an ISO 8601 date or time."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import click

_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*(s|m|h|d|w|y|sec|min|second|minute|hour|day|week|year)s?(?<!ms)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "y": 365 * 86_400}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Moment(click.ParamType[int]):
    """Microseconds since 1970. A time without a zone is UTC, as are all the times that we print."""

    name = "time"

    def __init__(self, *, ahead: bool = False, end_of_day: bool = False) -> None:
        """A span counts back from now unless `ahead`. With `end_of_day`, a date includes that day."""
        self._ahead = ahead
        self._end_of_day = end_of_day

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip()
        try:
            if span := _SPAN.fullmatch(text.lower()):
                offset = timedelta(seconds=float(span[1]) * _SECONDS[span[2][0]])
                moment = datetime.now(UTC) + (offset if self._ahead else -offset)
            else:
                text = re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", text.upper().removesuffix(" UTC"))
                moment = datetime.fromisoformat(text)
                moment += timedelta(days=self._end_of_day and bool(_DATE.fullmatch(text)))
        except (ValueError, OverflowError):
            self.fail(f'"{value}" is neither a span such as 30m, 12h or 90d, nor a time such as 2027-01-31T09:00Z')
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


since_option = click.option("--since", "since_us", type=Moment(), help="From this time (UTC), or this long ago: 2h.")
until_option = click.option("--until", "until_us", type=Moment(end_of_day=True), help="Up to this time or day.")
