"""Opens the store for a query, with the index up to date."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click

from mcp_audit_proxy import app
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.gateway.orphans import close_orphans
from mcp_audit_proxy.ledger.log import Log
from mcp_audit_proxy.settings import Settings


@asynccontextmanager
async def reading(settings: Settings) -> AsyncIterator[Log]:
    async with app.open_store(settings) as log:
        try:
            await close_orphans(log)
        except ProxyError as error:
            # A full or damaged store is when the log is wanted most.
            click.echo(f"warning: the newest calls may be missing or shown as pending: {error}", err=True)
        yield log
