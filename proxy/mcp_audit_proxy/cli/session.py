"""The official MCP client, for commands that talk to a running proxy as any agent would."""

import re
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from mcp_audit_proxy.cli.target import ca_file_option
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.hosts import is_loopback
from mcp_audit_proxy.protocol.methods import IMPLEMENTATION
from mcp_audit_proxy.settings import TOKEN_VARIABLE, URL_VARIABLE, Settings

if TYPE_CHECKING:
    from mcp import Client

F = TypeVar("F", bound=Callable[..., Any])


def proxy_options(command: F) -> F:
    url = click.option("--url", envvar=URL_VARIABLE, show_envvar=True, help="Default: this machine's proxy, at /mcp.")
    token = click.option("--token", envvar=TOKEN_VARIABLE, show_envvar=True, help="A bearer token.")
    return url(token(ca_file_option(command)))


def local_url(settings: Settings) -> str:
    return f"{'https://localhost' if settings.tls_cert else 'http://127.0.0.1'}:{settings.port}{settings.mcp_path}"


@asynccontextmanager
async def client_for(url: str, token: str | None, ca_file: str | None = None) -> AsyncIterator["Client"]:
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client
    from mcp.shared.exceptions import MCPError
    from mcp.types import Implementation

    if not token or not token.strip():
        raise ProxyError("no token was given", f"export {TOKEN_VARIABLE}=$(mcp-audit-proxy token create NAMESPACE)")
    headers = {"Authorization": f"Bearer {token.strip()}"}
    if not re.fullmatch("[!-~]+", token.strip()):
        raise ProxyError("the token has characters that no token has", "it may have been cut short when it was copied")
    try:
        local = is_loopback(httpx2.URL(url).host)
    except httpx2.InvalidURL:
        raise ProxyError(f"{url} is not a valid URL") from None
    verify = ssl.create_default_context(cafile=ca_file) if ca_file else True
    try:
        async with httpx2.AsyncClient(
            headers=headers, timeout=httpx2.Timeout(30, read=None), trust_env=not local, verify=verify
        ) as http:
            transport = streamable_http_client(url, http_client=http, max_sse_event_size=None)
            async with Client(transport, client_info=Implementation.model_validate(IMPLEMENTATION)) as client:
                yield client
    except* httpx2.HTTPError as group:
        raise ProxyError(f"cannot reach {url}: {_first(group)}", "is `mcp-audit-proxy serve` running?") from None
    except* (MCPError, ProxyError) as group:
        error = _first(group)
        raise error if isinstance(error, ProxyError) else ProxyError(str(error)) from None


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def all_tools(client: "Client") -> list[Any]:
    tools, cursor = [], None
    seen: set[str | None] = set()
    while cursor not in seen:
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor
    return tools
