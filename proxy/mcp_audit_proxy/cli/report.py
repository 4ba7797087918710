import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, run
from mcp_audit_proxy.cli.display import progress_bar
from mcp_audit_proxy.cli.reading import reading
from mcp_audit_proxy.cli.scope import namespaces_in
from mcp_audit_proxy.cli.times import since_option, until_option
from mcp_audit_proxy.cli.verify import no_anchors_option, verify_store
from mcp_audit_proxy.config.answers import load_answers
from mcp_audit_proxy.evidence.anchors.check import AnchorCheck
from mcp_audit_proxy.evidence.export import Selection
from mcp_audit_proxy.evidence.reports.figures import Figures, gather
from mcp_audit_proxy.evidence.reports.pack import record_report, write_pack
from mcp_audit_proxy.evidence.reports.questions import Answers, blank_form
from mcp_audit_proxy.evidence.reports.render import Document, render
from mcp_audit_proxy.evidence.reports.subject import holdings
from mcp_audit_proxy.ledger.log import Log

T = TypeVar("T")

_KINDS = {
    "clauses": "Evidence for each clause of the EU AI Act and the GDPR that a log bears on.",
    "annex-iv": "A skeleton of the provider's technical documentation.",
    "deployer": "The deployer's report, with appendices for a DPIA and a FRIA.",
    "annex-viii": "The information for registration, sections A to C.",
}
_COMMON = [
    click.option(
        "--answers",
        type=Path,
        metavar="FILE",
        callback=lambda ctx, param, path: load_answers(path) if path else {},
        help="The form from `report answers`, filled in.",
    ),
    click.option("--namespace", help="Only this namespace. Default: all."),
]
_OF_THE_LOG = [since_option, until_option, no_anchors_option]
_TO_A_FILE = [
    click.option(
        "--html", is_flag=True, help="Printable HTML, not Markdown. An --output that ends in .html says so too."
    ),
    click.option("--output", "-o", type=Path, metavar="FILE", help="Write to this file instead of stdout."),
]


def _with(*options: Callable[[Any], Any]) -> Callable[[T], T]:
    def decorate(command: T) -> T:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


@click.group()
def report() -> None:
    """Write a document from the log and your answers. None of them claims compliance."""


@report.command("answers")
def answers_() -> None:
    """Print the form for your answers, as TOML."""
    click.echo(blank_form(), nl=False)


@report.command()
@click.argument("subject")
@_with(*_COMMON, *_TO_A_FILE)
def subject(subject: str, answers: Answers, namespace: str | None, **where: Any) -> None:
    """What is held about a person, and who received it. Recorded, without SUBJECT."""

    async def work() -> Document:
        async with reading(configure()) as log:
            found = await holdings(log, app.keepers(), subject, await namespaces_in(log, namespace))
            await record_report(log, "subject", actor(), namespace)
            made = time.time_ns() // 1000
            return render("subject", answers, subject=subject, namespace=namespace, found=found, made=made)

    _write(run(work()), **where)


@report.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@_with(*_COMMON, *_OF_THE_LOG)
def pack(folder: Path, answers: Answers, **chosen: Any) -> None:
    """The four documents in both forms, with an export and the key, in a new FOLDER."""

    async def work(log: Log, figures: Figures) -> list[str]:
        with progress_bar("exporting") as progress:
            return await write_pack(log, figures, answers, folder, actor(), progress)

    _flag(run(_with_figures(work, **chosen)))
    click.echo(f"The pack is in {folder}. Begin with README.html.")


def _add_document(kind: str, summary: str) -> None:
    @report.command(kind, help=summary)
    @_with(*_COMMON, *_OF_THE_LOG, *_TO_A_FILE)
    def document(answers: Answers, html: bool, output: Path | None, **chosen: Any) -> None:
        async def work(log: Log, figures: Figures) -> Document:
            await record_report(log, kind, actor(), figures.selection.namespace)
            return render(kind, answers, figures=figures)

        _write(run(_with_figures(work, **chosen)), html, output)


for _kind, _summary in _KINDS.items():
    _add_document(_kind, _summary)


async def _with_figures(work: Callable[[Log, Figures], Awaitable[T]], offline: bool, **chosen: Any) -> T:
    """No figure is given of a log that does not verify."""
    async with reading(settings := configure()) as log:
        await namespaces_in(log, chosen["namespace"])
        with progress_bar("verifying") as progress:
            anchors = AnchorCheck(settings.anchors, None, (), offline=offline)
            verdict = await verify_store(settings, progress, anchors=anchors)
        return await work(log, await gather(log, verdict, Selection(**chosen)))


def _write(document: Document, html: bool, output: Path | None) -> None:
    text = document.html if html or (output and output.suffix.lower() in (".html", ".htm")) else document.markdown
    if output:
        output.write_bytes(text.encode())
    else:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
    _flag(document.unanswered)


def _flag(unanswered: Sequence[str]) -> None:
    if unanswered:
        some = ", ".join(unanswered[:5]) + ", ..." * (len(unanswered) > 5)
        click.echo(f"{len(unanswered)} fields are unanswered ({some}); `report answers` prints the form", err=True)
