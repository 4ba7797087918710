import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands and options in a shell."""
    script = get_completion_class(shell)
    assert script
    click.echo(script(ctx.find_root().command, {}, "mcp-audit-proxy", "_MCP_AUDIT_PROXY_COMPLETE").source())
