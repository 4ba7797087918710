import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from mcp_audit_proxy.cli.common import configure, json_option, printable, run
from mcp_audit_proxy.cli.session import all_tools, client_for, local_url, proxy_options
from mcp_audit_proxy.protocol.frames import fields


def _checked(_: click.Context, __: click.Parameter, words: tuple[str, ...]) -> tuple[str, ...]:
    _whole(words)
    return words


arguments_argument = click.argument("arguments", nargs=-1, metavar="[NAME=VALUE... | JSON]", callback=_checked)


@click.command()
@click.argument("tool")
@arguments_argument
@proxy_options
@json_option
def call(
    tool: str, arguments: tuple[str, ...], url: str | None, token: str | None, ca_file: str | None, as_json: bool
) -> None:
    """Call a tool through a running proxy. Exits 1 if the tool fails.

    \b
    mcp-audit-proxy call store_memory text="Ada prefers tabs"
    mcp-audit-proxy call search_memories '{"query": "tabs", "limit": 3}'
    """
    settings = configure()

    async def work() -> Any:
        async with client_for(url or local_url(settings), token, ca_file) as client:
            return await client.call_tool(tool, arguments_of(arguments, tool, await all_tools(client)))

    result = run(work())
    if as_json:
        click.echo(result.model_dump_json(by_alias=True, exclude_unset=True))
    else:
        texts = [block.text if block.type == "text" else f"[{block.type}: use --json]" for block in result.content]
        text = "\n".join(texts or [json.dumps(result.structured_content)]).removesuffix("\n")
        click.echo("\n".join(map(printable, text.expandtabs().splitlines())) if sys.stdout.isatty() else text)
    sys.exit(1 if result.is_error else 0)


def arguments_of(words: Sequence[str], tool: str, tools: Sequence[Any]) -> dict[str, Any]:
    schema: Mapping[str, Any] = next((one.input_schema for one in tools if one.name == tool), {})
    return _pairs(words, schema) if (whole := _whole(words)) is None else whole


def _whole(arguments: Sequence[str]) -> dict[str, Any] | None:
    if len(arguments) == 1 and arguments[0].lstrip().startswith("{"):
        try:
            return dict(json.loads(arguments[0]))
        except ValueError as error:
            raise click.UsageError(f"the arguments are not valid JSON: {error}") from None
    if not all("=" in argument for argument in arguments):
        raise click.UsageError("give the arguments as NAME=VALUE, or as one JSON object")
    return None


def _pairs(arguments: Sequence[str], schema: Mapping[str, Any]) -> dict[str, Any]:
    """A value is text if the tool takes text there, so that `007` and `true` can be."""
    values = {}
    for name, _, text in (argument.partition("=") for argument in arguments):
        wanted = fields(fields(schema.get("properties")).get(name))
        types = str([wanted.get("type"), *(fields(choice).get("type") for choice in wanted.get("anyOf", ()))])
        try:
            values[name] = text if "string" in types else json.loads(text)
        except ValueError:
            values[name] = text
    return values
