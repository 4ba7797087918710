from dataclasses import asdict

import click

from mcp_audit_proxy.cli.common import configure, json_option, print_json, run
from mcp_audit_proxy.cli.display import print_fields, span
from mcp_audit_proxy.cli.reading import reading
from mcp_audit_proxy.evidence import status as evidence
from mcp_audit_proxy.evidence.duties import Duties


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the state of the log, and the proxies that are writing to it."""
    settings = configure()

    async def work() -> tuple[evidence.Status, dict[str, int]]:
        async with reading(settings) as log:
            return await evidence.status(log, Duties(log, settings).anchor_names), await evidence.calls_by_outcome(log)

    found, calls = run(work())
    if as_json:
        print_json({"home": str(settings.home), **asdict(found), "calls": calls})
        return
    outside = "none" if found.outside_records is None else f"covers {found.outside_records:,} records"
    fields: list[tuple[str, object]] = [
        ("data folder", settings.home),
        ("database", f"PostgreSQL, schema {settings.database_schema}" if settings.database_url else None),
        ("key", found.key),
        ("records", f"{found.records:,}"),
        ("restored", "nothing is recorded until you run `recover`" if found.awaits_recovery else None),
        ("outside checkpoint", outside),
        *(("anchor", _lag(one)) for one in found.anchors),
        ("legal holds", found.holds or None),
        ("incidents", _counts(found.incidents) if found.incidents else None),
        ("retention", found.retention_trouble and f"failing: {found.retention_trouble}"),
        ("calls", _counts(calls)),
        ("namespaces", found.namespaces),
        ("tokens", _counts(found.tokens)),
        ("free disk", None if found.free_bytes is None else f"{found.free_bytes / 1e9:,.1f} GB"),
    ]
    serving = [proxy for proxy in found.proxies if "url" in proxy]
    for proxy in serving:
        fields.append(("proxy", f"{proxy['url']} (process {proxy['pid']} on {proxy.get('host', '?')})"))
        fields += [(f"  {name}", f"{about['target']}: {about['state']}") for name, about in proxy["upstreams"].items()]
    print_fields(fields if serving else [*fields, ("proxy", "none is running")])


def _lag(lag: evidence.AnchorLag) -> str:
    when = "never" if lag.seconds_ago is None else f"{span(lag.seconds_ago)} ago"
    return f"{lag.to}: {when}, {lag.records_behind:,} records behind{f'; failing: {lag.trouble}' * bool(lag.trouble)}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda c: -c[1])) or "none"
