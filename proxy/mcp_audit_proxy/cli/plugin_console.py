"""What a plugin's commands are given of the command line."""

import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import click

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, print_json, printable, run
from mcp_audit_proxy.cli.display import Table, progress_bar, shorten
from mcp_audit_proxy.cli.inputs import read_key, read_lines
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.evidence.check_export import check_export
from mcp_audit_proxy.ledger.log import namespace_named
from mcp_audit_proxy.ledger.record import Payload
from mcp_audit_proxy.plugin import Context, Plugin, ToolError
from mcp_audit_proxy.settings import Settings
from mcp_audit_proxy.upstreams.plugin_context import PluginContext, run_tool

T = TypeVar("T")

_CELL_LENGTH = 100


class PluginConsole:
    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def run(self, namespace: str, work: Callable[[Settings, Context], Awaitable[T]], *, create: bool = False) -> T:
        async def within() -> T:
            async with app.open_store(settings := configure(), create=create) as log:
                found = await (namespace_named(log, namespace, actor()) if create else log.namespaces.named(namespace))
                return await work(
                    settings, PluginContext(log, self._plugin.name, found, actor()["actor"], operator=True)
                )

        try:
            return run(within())
        except ToolError as error:
            raise ProxyError(str(error)) from None

    def call(
        self, namespace: str, tool: str, arguments: Mapping[str, Any], *, create: bool = False
    ) -> Mapping[str, Any]:
        async def work(settings: Settings, context: Context) -> Mapping[str, Any]:
            service = self._plugin.open(settings)
            try:
                return await run_tool(service, context, tool, arguments)
            finally:
                await service.close()

        return self.run(namespace, work, create=create)

    def read_export(self, file: str, key: str, see: Callable[[Mapping[str, Any], str | None, bytes], None]) -> None:
        def pass_on(leaf: Mapping[str, Any], payload: Payload | None, erased: bool) -> None:
            if not erased and leaf["kind"].startswith(f"{self._plugin.name}."):
                see(leaf, payload.context["namespace"] if payload else None, payload.frame if payload else b"")

        with progress_bar("verifying") as progress:
            check_export(read_lines(file, progress), read_key(key), {}, pass_on)

    def print_json(self, value: object) -> None:
        print_json(value)

    def print_table(self, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        Table(*headings).print([[None if c is None else shorten(str(c), _CELL_LENGTH) for c in row] for row in rows])

    def say(self, text: str) -> None:
        sys.stdout.flush()
        click.echo(printable(text), err=True)

    def flush(self) -> None:
        sys.stdout.flush()

    def progress(self, description: str) -> AbstractContextManager[Callable[[int, int], None]]:
        return progress_bar(description)
