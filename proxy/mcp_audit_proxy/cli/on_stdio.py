"""Commands that an MCP client starts. It hides their stderr, so a failure to start is also its first answer."""

import sys
from typing import Any

import click

from mcp_audit_proxy.cli.common import fail
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.fronts.stdio import answer_with_failure


class StdioCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _explain(error.format_message())
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _explain(error.format_message())
            raise
        except ProxyError as error:
            try:
                fail(error, 1)
            finally:
                _explain(f"{error} ({error.hint})" if error.hint else str(error))


def _explain(reason: str) -> None:
    if not sys.stdin.isatty():
        answer_with_failure(f"mcp-audit-proxy could not start: {reason}")
