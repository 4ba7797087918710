import click
from yarl import URL

from mcp_audit_proxy import app
from mcp_audit_proxy.cli.common import actor, configure, run
from mcp_audit_proxy.cli.target import is_url
from mcp_audit_proxy.config.shapes import did_you_mean, upstream_name
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.ledger.log import namespace_named
from mcp_audit_proxy.upstreams import template
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.oauth import OAuth


@click.command()
@click.argument("upstream")
@click.option("--namespace", help="Whose URL to sign in to, if it holds ${namespace}.")
def login(upstream: str, namespace: str | None) -> None:
    """Sign in to UPSTREAM, a name in --config or a URL, in a browser.

    Every proxy on this data folder then uses and refreshes the tokens, for all of its namespaces.
    """
    name = "main" if is_url(upstream) else upstream_name(upstream)
    settings = configure(target=(name, {"url": upstream})) if is_url(upstream) else configure(upstreams=True)
    if not (one := settings.upstreams.get(name)) or not one.url:
        hint = did_you_mean(name, settings.upstreams.keys() - {name}) or "give its URL, or --config"
        raise ProxyError(f'no upstream with a URL is named "{upstream}"', hint)
    if template.PLACEHOLDER in one.url and not namespace:
        raise click.UsageError("its URL depends on the namespace, so give --namespace")
    address = one.url

    async def work() -> None:
        async with app.open_store(settings, create=True) as log:
            alias = Upstream(name, one).alias(await namespace_named(log, namespace, actor())) if namespace else ""
            await OAuth(log, name, one).login(str(URL(template.fill(address, alias))), actor())

    run(work())
    click.echo(f"signed in to {upstream}")
