"""Templates into responses. What a caller chose stays text, and cannot hide or reorder its neighbours."""

import json
import re
from collections.abc import Mapping
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from mcp_audit_proxy import __version__
from mcp_audit_proxy.evidence.masking import mask, mask_start
from mcp_audit_proxy.evidence.tool_changes import difference
from mcp_audit_proxy.gateway.client import Answer, Headers
from mcp_audit_proxy.times import as_datetime, iso_time

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
MAX_SHOWN_LENGTH = 100_000

# Controls, changes of direction, and the tag characters in which instructions can be hidden from a reader.
_UNSEEN = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ud800-\udfff\ufeff"
    "\U000e0000-\U000e007f]"
)
_JSON_PART = re.compile(r'("(?:[^"\\\n]++|\\.)*+"(?:\s*:)?|(?<![\w"])(?:-?\d[\d.eE+-]*+|true|false|null)\b)')
_MAX_COLOURED_LENGTH = 20_000


class Links:
    """Every link is relative, so the console works under any prefix that an ingress gives it."""

    def __init__(self, root: str, page: str, query: Mapping[str, str]) -> None:
        self.root = root
        self.page = page
        self.query = query

    def to(self, page: str, /, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, errors="replace")
        return f"{self.root}{page}{'?' * bool(given)}{given}"

    def within(self, page: str, **query: object) -> str:
        """Another page, about the same namespace."""
        return self.to(page, **{"namespace": self.query.get("namespace"), **query})

    def here(self, /, **changes: object) -> str:
        return self.to(self.page, **{**self.query, **changes})


def _visible(value: object) -> object:
    if value is None:
        return ""
    if type(value) is str and not value.isprintable():
        return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), value)
    return value


def _coloured(text: str) -> Markup:
    pieces = _JSON_PART.split(text) if len(text) <= _MAX_COLOURED_LENGTH else [text]
    return Markup().join(
        Markup('<span class="{}">{}</span>').format(_kind(piece), _visible(piece))
        if place % 2
        else str(_visible(piece))
        for place, piece in enumerate(pieces)
    )


def _kind(piece: str) -> str:
    return "key" if piece.endswith(":") else "string" if piece.endswith('"') else "atom"


def duration(ms: float | None) -> str:
    if ms is None:
        return "\N{EN DASH}"
    value, unit = (ms, "ms") if ms < 999.5 else (ms / 1000, "s")
    return f"{value:,.{0 if value >= 99.95 or not value else 1}f}\N{NO-BREAK SPACE}{unit}"


def _value_of(value: object, name: str) -> str:
    """As JSON, and masked if its name is that of a credential."""
    return mask(json.dumps({name: value}, ensure_ascii=False))[len(json.dumps(name, ensure_ascii=False)) + 3 : -1]


def _ago(seconds: int) -> str:
    size, unit = next((one for one in ((86_400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * one[0]), (1, "s"))
    return f"{seconds // size} {unit} ago"


def _moment(time: int | str) -> str:
    return (iso_time(time) if isinstance(time, int) else time)[:19].replace("T", " ")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "ago": _ago,
        "coloured": _coloured,
        "day_and_hour": lambda time_us: as_datetime(time_us).strftime("%b %d, %H:%M"),
        "duration": duration,
        "grouped": "{:,}".format,
        "iso": iso_time,
        "json": partial(json.dumps, indent=2, ensure_ascii=False),
        "value_of": _value_of,
        "masked": lambda text: mask_start(str(text), MAX_SHOWN_LENGTH),
        "moment": _moment,
    }
    environment.globals |= {"version": __version__, "difference": difference}
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def headers(kind: str = "text/html", more: Mapping[str, str] | None = None) -> Headers:
    return [*{**_HEADERS, "Content-Type": f"{kind}; charset=utf-8", **(more or {})}.items()]


def html(text: str, status: int = 200, more: Mapping[str, str] | None = None) -> Answer:
    return Answer(status, text.encode(), headers(more=more))
