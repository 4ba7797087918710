import os
from base64 import b64decode
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click
import orjson
from yarl import URL

from mcp_audit_proxy.cli.call import arguments_argument, arguments_of
from mcp_audit_proxy.cli.common import configure, run
from mcp_audit_proxy.cli.inputs import read_key
from mcp_audit_proxy.cli.session import all_tools, client_for, local_url, proxy_options
from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.ledger.checkpoint import VerifierKey
from mcp_audit_proxy.ledger.merkle import includes

if TYPE_CHECKING:
    from mcp import Client

_AUDIT_TOOLS = {"export_compliance_report", "verify_audit_chain"}


@click.command()
@click.argument("tool", default="get_memory_stats")
@arguments_argument
@click.option("--key", help="The log's public key, or a file that holds it. Default: the one that the proxy names.")
@proxy_options
def probe(
    tool: str, arguments: tuple[str, ...], key: str | None, url: str | None, token: str | None, ca_file: str | None
) -> None:
    """Call a tool through a running proxy, and check that its record is in the signed log. Needs the scope audit."""
    settings, trusted, label = configure(), read_key(key) if key else None, f"probe-{os.urandom(8).hex()}"

    async def work() -> str:
        labelled = str(URL(url or local_url(settings)).update_query(session=label))
        async with client_for(labelled, token, ca_file) as client:
            tools = await all_tools(client)
            if not {one.name for one in tools} >= _AUDIT_TOOLS:
                raise ProxyError("this token cannot read its records", "make one with `--scope call,memory,audit`")
            if (await client.call_tool(tool, arguments_of(arguments, tool, tools))).is_error:
                raise ProxyError(f"the tool {tool} failed", "`mcp-audit-proxy call` shows its answer")
            row = await _row_of(client, label)
            return _check(row, await _ask(client, "verify_audit_chain", start_id=row["id"], end_id=row["id"]), trusted)

    click.echo(run(work()))


async def _ask(client: "Client", tool: str, **arguments: object) -> Mapping[str, Any]:
    answer: Mapping[str, Any] = (await client.call_tool(tool, arguments)).structured_content
    if answer["status"] != "ok":
        raise ProxyError(f"{tool}: {answer['error']}")
    return dict(answer["data"])


async def _row_of(client: "Client", label: str) -> Mapping[str, Any]:
    cursor = 0
    while cursor is not None:
        page = await _ask(client, "export_compliance_report", from_date="10m", cursor=cursor)
        for row in map(orjson.loads, page["ndjson"].encode().splitlines()):
            if row["session_id"] == label and row["tool_name"] != "export_compliance_report":
                return dict(row)
        cursor = page["next_cursor"]
    raise ProxyError("the call was answered, and the log does not show it")


def _check(row: Mapping[str, Any], chain: Mapping[str, Any], trusted: VerifierKey | None) -> str:
    if chain["status"] != "ok":
        raise Tampered(chain["message"], chain["broken_at"])
    checkpoint = (trusted or VerifierKey.parse(chain["key"])).open(chain["checkpoint"].encode())
    proof = [b64decode(one) for one in chain["proof"]]
    if not includes(checkpoint.root, checkpoint.size, row["id"], bytes.fromhex(row["row_hash"]), proof):
        raise Tampered("it is not proven to be in the signed log", row["id"])
    return f"call {row['call_id']} is record {row['id']} of {checkpoint.size}, signed by {checkpoint.key}"
