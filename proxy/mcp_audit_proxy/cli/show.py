from dataclasses import asdict

import click
import orjson

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, json_option, print_json, printable, run
from mcp_audit_proxy.cli.display import Table, print_fields, room_after, short_time, shorten
from mcp_audit_proxy.cli.reading import reading
from mcp_audit_proxy.evidence.context import CallContext, context_of
from mcp_audit_proxy.evidence.transcript import ShownRecord, Transcript, find_call, transcript
from mcp_audit_proxy.protocol import splice
from mcp_audit_proxy.times import iso_time


@click.command()
@click.argument("call_id")
@click.option("--reveal", is_flag=True, help="Do not mask credentials. This is itself recorded.")
@click.option("--context", "with_context", is_flag=True, help="Add what the agent knew: results, memories and tools.")
@json_option
def show(call_id: str, reveal: bool, with_context: bool, as_json: bool) -> None:
    """Show one call's records, each proven against the signed checkpoint."""

    async def work() -> tuple[Transcript, CallContext | None]:
        async with reading(configure()) as log:
            found = await transcript(log, await find_call(log, call_id), actor() if reveal else None)
            if not with_context:
                return found, None
            return found, await context_of(log, app.keepers(), found.call, found.records[0].leaf)

    found, known = run(work())
    if as_json:
        records = [
            {"leaf": r.leaf, "context": _fragment(r.context), "frame": r.frame, "erased_by": r.erased_by}
            for r in found.records
        ]
        more = {"checkpoint": found.checkpoint.note.decode(), **({"context": known} if known else {})}
        print_json(asdict(found.call) | {"records": records, **more})
        return
    call = found.call
    print_fields(
        [
            *(("call", call.call_id), ("continues", found.records[0].leaf.get("parent")), ("time", call.time)),
            *(("namespace", call.namespace), ("principal", call.principal), ("token", call.token_id)),
            *(("client", call.client), ("session", call.session), ("upstream", call.upstream)),
            *(("method", call.method), ("tool", call.tool), ("outcome", call.outcome)),
            ("duration", None if call.duration_ms is None else f"{call.duration_ms:.1f} ms"),
            ("proof", f"all {len(found.records)} records are in the signed tree of {found.checkpoint.size}"),
        ]
    )
    for record in found.records:
        _print_record(record)
    if known:
        _print_context(known)


def _print_context(known: CallContext) -> None:
    click.secho(f"\nearlier results in this session{', of which these are the last' * known.has_more}", bold=True)
    for call, result in ((one.call, one.result) for one in known.earlier):
        what = f"{call.upstream}/{call.tool or call.method}: {call.outcome}"
        click.echo(printable(f"{short_time(call.time)}  {call.call_id}  {what}"))
        click.echo(f"  < {shorten(printable(result or '(not kept)'), room_after(4))}")
    click.echo("none\n" * (not known.earlier), nl=False)
    if known.memories:
        click.secho("\nmemories returned to it", bold=True)
        Table("ID", "BY CALL", "NOW", "TEXT").print([(m.id, m.returned_by, m.now, m.text) for m in known.memories])
    for one in known.definitions:
        click.secho(
            printable(f"tools of {one.upstream}, as listed at {short_time(one.since)}").join(["\n", ""]), bold=True
        )
        click.echo("\n".join(map(printable, [", ".join(one.tools), *(one.definition or "").splitlines()])))


def _fragment(text: str) -> orjson.Fragment:
    return orjson.Fragment(splice.mend_surrogates(text.encode()))


def _print_record(record: ShownRecord) -> None:
    leaf, context = record.leaf, record.notes
    notes = [leaf["kind"], leaf.get("from") and f"from the {leaf['from']}", leaf.get("outcome"), context.get("reason")]
    notes += [leaf.get("withheld") and "withheld from the client", iso_time(leaf["time"])]
    click.secho(printable(f"record {leaf['index']}: {', '.join(filter(None, notes))}").join(["\n", ""]), bold=True)
    if text := record.pretty_frame:
        click.echo("\n".join(map(printable, text.split("\n"))))
    if record.erased_by is not None:
        click.echo(f"its payload was erased; see record {record.erased_by}")
    if context.get("frame_sha256"):
        click.echo(f"only the frame's SHA-256 is kept: {context['frame_sha256']}")
    if edits := record.edits:
        click.secho(f"set by the proxy: {printable(edits)}", dim=True)
