import time
from contextlib import suppress
from typing import Any

import click
import msgspec

from mcp_audit_proxy import app
from mcp_audit_proxy.access.identity import DEFAULT_SCOPES, SCOPES, Terms
from mcp_audit_proxy.access.tokens import Token, create_token, list_tokens, revoke_token
from mcp_audit_proxy.cli.common import actor, configure, json_option, print_json, printable, run
from mcp_audit_proxy.cli.display import Table
from mcp_audit_proxy.cli.times import Moment
from mcp_audit_proxy.ledger.folder import NoLog
from mcp_audit_proxy.times import iso_time

_MAX_LIST_LENGTH = 4000


@click.group()
def token() -> None:
    """Create, list and revoke bearer tokens."""


@token.command()
@click.argument("namespace")
@click.option("--name", help="Who will use it: the principal in the log. Default: the namespace.")
@click.option("--scope", multiple=True, help=f"Any of {', '.join(SCOPES)}. Default: {','.join(DEFAULT_SCOPES)}.")
@click.option("--expires", type=Moment(ahead=True), help="A span such as 90d, or a time. Default: never.")
@click.option("--tools", multiple=True, help="Only these tools: names or patterns such as read_*.")
@click.option("--upstreams", multiple=True, help="Only these upstreams; memory is one.")
@click.option("--delegate", is_flag=True, help="Let it pick NAMESPACE/USER by ?user= or X-Audit-User.")
@click.option(
    "--authority", type=click.FloatRange(0, 1), default=1, help="The most that its memories carry. Default: 1."
)
@json_option
def create(
    namespace: str,
    name: str | None,
    scope: tuple[str, ...],
    expires: int | None,
    tools: tuple[str, ...],
    upstreams: tuple[str, ...],
    delegate: bool,
    authority: float,
    as_json: bool,
) -> None:
    """Print a new token for NAMESPACE. It cannot be shown again."""
    if expires is not None and expires <= time.time() * 1e6:
        raise click.BadParameter("that time has passed", param_hint="--expires")
    scopes = map(str.lower, _words(scope, "--scope") or DEFAULT_SCOPES)
    terms = Terms(_words(tools, "--tools"), _words(upstreams, "--upstreams"), delegate, round(authority * 100))

    async def work() -> tuple[Token, str]:
        async with app.open_store(configure(), create=True) as log:
            return await create_token(log, namespace, name or namespace, scopes, expires, actor(), terms)

    made, secret = run(work())
    if as_json:
        print_json(_describe(made) | {"token": secret})
    else:
        click.echo(secret)
        click.echo(f"token {made.id}: namespace {printable(namespace)}, scopes {','.join(made.scopes)}", err=True)


@token.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the tokens, without their secrets."""

    async def work() -> list[Token]:
        with suppress(NoLog):
            async with app.open_store(configure()) as log:
                return await list_tokens(log)
        return []

    tokens = run(work())
    if as_json:
        for one in tokens:
            print_json(_describe(one))
    elif tokens:
        headings = ("ID", "NAMESPACE", "NAME", "SCOPES", "CREATED", "EXPIRES", "STATE", "TERMS")
        Table(*headings, coloured="STATE").print([_row(one) for one in tokens])
    else:
        click.echo("no tokens yet; run `mcp-audit-proxy token create NAMESPACE`", err=True)


@token.command()
@click.argument("token_id", metavar="ID")
def revoke(token_id: str) -> None:
    """Revoke a token. A running proxy refuses it, and cuts its streams, within a second."""

    async def work() -> bool:
        async with app.open_store(configure()) as log:
            return await revoke_token(log, token_id.strip().lower(), actor())

    click.echo(f"token {token_id} is revoked" if run(work()) else f"token {token_id} was already revoked")


def _words(given: tuple[str, ...], option: str) -> tuple[str, ...] | None:
    words = tuple(word.strip() for word in ",".join(given).split(",") if word.strip())
    # An empty variable in a script must not give a token that may do everything.
    if given and not (words and len(",".join(words)) <= _MAX_LIST_LENGTH and all(map(str.isprintable, words))):
        raise click.BadParameter(
            f"give names separated by commas, in up to {_MAX_LIST_LENGTH} characters", param_hint=option
        )
    return words or None


def _row(one: Token) -> tuple[object, ...]:
    said = _describe(one)
    who = (one.id, one.namespace.name, one.name, ",".join(one.scopes))
    return *who, said["created"][:10], said["expires"], one.state, one.terms.summary


def _describe(one: Token) -> dict[str, Any]:
    times = {"created": one.created_us, "expires": one.expires_us, "revoked": one.revoked_us}
    return {
        "id": one.id,
        "namespace": one.namespace.name,
        "name": one.name,
        "scopes": one.scopes,
        "state": one.state,
        **msgspec.structs.asdict(one.terms),
        **{name: time_us and iso_time(time_us)[:19] + "Z" for name, time_us in times.items()},
    }
