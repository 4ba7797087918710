from pathlib import Path

import click

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, run
from mcp_audit_proxy.cli.display import progress_bar
from mcp_audit_proxy.cli.inputs import read_checkpoints
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence import recovery
from mcp_audit_proxy.evidence.check_store import check_store
from mcp_audit_proxy.ledger import proofs
from mcp_audit_proxy.ledger.checkpoint import Checkpoint
from mcp_audit_proxy.ledger.folder import CHECKPOINTS, open_folder
from mcp_audit_proxy.ledger.notes import copy_notes
from mcp_audit_proxy.settings import Settings


@click.command()
@click.argument(
    "replicas", nargs=-1, metavar="[FOLDER...]", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--checkpoint", "kept", multiple=True, metavar="FILE", help="A checkpoint that was kept elsewhere.")
@click.option("--reason", help="Why the store was restored, for the record.")
@click.option("--force", is_flag=True, help="Record a gap though no checkpoint shows one.")
@click.option("--yes", is_flag=True, help="Do not ask.")
def recover(replicas: tuple[Path, ...], kept: tuple[str, ...], reason: str | None, force: bool, yes: bool) -> None:
    """After a restore: record the gap, go on under a new key and origin, and redo erasures, revocations and holds.

    Each FOLDER is a copy of another replica's data folder, or of its checkpoints.
    """
    settings = configure()
    others = [folder / CHECKPOINTS if (folder / CHECKPOINTS).is_dir() else folder for folder in replicas]
    if empty := [folder for folder in others if not (folder / "latest").exists()]:
        raise ProxyError(f"{empty[0]} has no checkpoint", "name a replica's data folder")
    notes = read_checkpoints([*kept, *(str(folder / "latest") for folder in others)])
    size, known, lost = run(_survey(settings, notes))
    if known and not lost and not force:
        click.echo("No record is missing that a checkpoint here covers, so there is no gap to record.")
        click.echo("Name other replicas' folders, or use --force, if the log may have been longer.")
    else:
        longest = max((one.size for one in lost), default=0)
        evidence = f"It once had {longest:,} or more." if lost else "No checkpoint shows whether it had more."
        click.echo(f"The store has {size:,} records, which verify. {evidence}")
        if not yes:
            click.confirm("Record the gap, which `verify` will report for ever?", abort=True)
        key = run(_record(settings, lost, {**actor(), "reason": reason})).key
        click.echo(f"The log goes on under a new key, for which the old one has signed:\n{key}")
        click.echo(f"Back up {settings.keys_folder}, give it to every replica, and start them.")
    for folder in others:
        copy_notes(folder, settings.home / CHECKPOINTS)
    if redone := run(_replay(settings)):
        click.echo(f"Done again from the notes kept outside the database: {redone:,}.")


async def _survey(settings: Settings, notes: dict[str, bytes]) -> tuple[int, list[Checkpoint], list[Checkpoint]]:
    async with open_folder(settings) as folder:
        with progress_bar("verifying") as progress:
            await check_store(folder, None, {}, app.load_plugins(), progress, against_own=False)
        known = [
            one for one in (folder.outside.peek(), *(folder.keys.open(n, name) for name, n in notes.items())) if one
        ]
        head = await proofs.stored_checkpoint(folder.database, folder.keys)
        return head.size, known, await recovery.not_extended(folder, head, known)


async def _record(settings: Settings, lost: list[Checkpoint], context: dict[str, str | None]) -> Checkpoint:
    async with open_folder(settings) as folder:
        return await recovery.record_gap(folder, lost, context)


async def _replay(settings: Settings) -> int:
    async with open_folder(settings) as folder:
        await recovery.allow_writing(folder)
    async with app.open_store(settings) as log:
        await log.ledger.check_head()
        return await recovery.replay_notes(log, app.keepers())
