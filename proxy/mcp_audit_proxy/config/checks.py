"""Settings that are each well formed, and together would be unsafe or would do nothing."""

import re
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from mcp_audit_proxy.config.shapes import RESERVED, did_you_mean
from mcp_audit_proxy.errors import ProxyError
from mcp_audit_proxy.hosts import is_loopback
from mcp_audit_proxy.settings import (
    HTTP_SOURCES,
    AnchorSettings,
    DeclaredToken,
    Limit,
    ModelSettings,
    OidcSettings,
    Rule,
    Settings,
    SourceSettings,
)

# No shared-secret algorithm: with one, whoever has the public key could sign.
_ALGORITHMS = re.compile(r"[RPE]S(256|384|512)|EdDSA")


def check_settings(settings: Settings, *, with_upstreams: bool) -> None:
    if not re.fullmatch(r"(?!pg_)[\w-]{1,63}", settings.database_schema, re.ASCII):
        raise ProxyError("database_schema must be up to 63 letters, digits, _ and -, and not begin with pg_")
    if settings.tls_key and not settings.tls_cert:
        raise ProxyError("tls_key is set without tls_cert")
    if not re.fullmatch(r"(/[\w.~-]+)*/?", settings.mcp_path, re.ASCII) or not settings.mcp_path:
        raise ProxyError(f'mcp_path must be a path such as /mcp, not "{settings.mcp_path}"')
    if settings.public_url and not re.match(r"https?://\w", settings.public_url):
        raise ProxyError("public_url must begin with https:// or http://")
    if settings.oidc:
        _check_oidc(settings.oidc)
    if github := settings.github:
        if not (github.users or github.organizations):
            raise ProxyError('"github" needs "users" or "organizations"', "otherwise anyone with an account could call")
        _require_tls("github.api_url", github.api_url)
    _check_tokens(settings.tokens)
    _check_anchors(settings.anchors)
    if settings.model:
        _check_model(settings.model)
    for name, source in settings.sources.items():
        _check_source(source, name, settings)
    for number, limit in enumerate(settings.limits):
        _check_limit(limit, f"limits[{number}]")
    if with_upstreams:
        _check_against_upstreams(settings)


def _check_tokens(tokens: list[DeclaredToken]) -> None:
    for number, one in enumerate(tokens):
        if not re.fullmatch(r"[\w.~+/=-]{32,4000}", one.secret.strip(), re.ASCII):
            hint = "`openssl rand -hex 32` makes one"
            raise ProxyError(f'"tokens[{number}].secret" must be at least 32 random letters and digits', hint)
    if len({(one.namespace, one.name or one.namespace) for one in tokens}) < len(tokens):
        raise ProxyError('two of "tokens" have the same namespace and name', 'give each a "name"')


def _check_anchors(anchors: AnchorSettings) -> None:
    if anchors.timestamp_url and not anchors.timestamp_ca_file:
        raise ProxyError(
            '"anchors.timestamp_url" needs "timestamp_ca_file"', "it holds the authority's root certificate"
        )
    if not anchors.s3_bucket and (anchors.s3_endpoint_url or anchors.s3_region or anchors.s3_unlocked):
        raise ProxyError('"anchors" has settings for S3, and no "s3_bucket"')
    if anchors.s3_bucket and not re.fullmatch(r"[\w.-]+", anchors.s3_bucket, re.ASCII):
        raise ProxyError(
            '"anchors.s3_bucket" is a bucket\'s name alone', "the rest goes in s3_prefix and s3_endpoint_url"
        )
    witnesses = (url for one in anchors.witnesses for url in (one.url, one.monitor_url))
    if not all(
        re.match(r"https?://[\w\[]", url) for url in (anchors.s3_endpoint_url, anchors.timestamp_url, *witnesses) if url
    ):
        raise ProxyError('each URL in "anchors" must begin with https:// or http://')


def _check_model(model: ModelSettings) -> None:
    if not re.fullmatch(r"[!-~]+", model.api_key):
        raise ProxyError('"model" needs an "api_key", with no spaces', 'write api_key = "${ANTHROPIC_API_KEY}"')
    if not model.price:
        hint = f'add prices."{model.name}" = {{ input = 1, output = 5 }}, in dollars for a million tokens'
        raise ProxyError(f'the price of "{model.name}" is not known, so no budget could hold', hint)
    _require_tls("model.base_url", model.base_url)


def _check_source(source: SourceSettings, name: str, settings: Settings) -> None:
    place, (least, most) = f'"sources.{name}"', source.window_range
    if not re.fullmatch(r"[a-z0-9]+([_-][a-z0-9]+)*", name) or len(name) > 64:
        raise ProxyError(f"{place}: a source's name is up to 64 small letters and digits, with single _ or -")
    if bool(source.url) == bool(source.upstream) or bool(source.upstream) != bool(source.tool):
        raise ProxyError(f'{place} needs either a "url", or an "upstream" and a "tool"')
    if source.upstream and source.upstream not in settings.upstreams:
        raise ProxyError(
            f'{place}: there is no upstream "{source.upstream}"', did_you_mean(source.upstream, settings.upstreams)
        )
    if (source.upstream and (source.headers or source.graphql)) or (
        source.url and source.arguments and not source.graphql
    ):
        raise ProxyError(f'{place}: "headers" and "graphql" go with a "url", and "arguments" with a tool or a query')
    if source.url and (not re.match(r"https?://[^/?#{}]+([/?]|$)", source.url) or "${namespace}" in source.url):
        raise ProxyError(f"{place} needs a URL whose host is fixed, with no placeholder but {{key}}")
    if source.graphql and re.search(r"\{key\}|(^|\})\s*(#.*\s*)*(mutation|subscription)\b", source.graphql):
        raise ProxyError(f'{place}: "graphql" is a query that only reads, and gets its key through "arguments"')
    pointers = [one for one in (source.version, source.value) if one is not None]
    if not pointers or not all(one[:1] in ("", "/") for one in pointers):
        raise ProxyError(f'{place} needs a "version" or a "value", as a JSON pointer such as "/content/0/text"')
    if not least <= source.window_seconds <= most:
        raise ProxyError(f'{place}: "window_seconds" is not between its least and its most')
    try:
        re.compile(source.key_pattern)
    except re.error as error:
        raise ProxyError(f'{place}: "key_pattern" is not a regular expression: {error}') from None


def _check_oidc(oidc: OidcSettings) -> None:
    for name in ("issuer", "audience"):
        if not getattr(oidc, name):
            raise ProxyError(f'"oidc" needs "{name}"')
    for name in () if oidc.allow_insecure_http else ("issuer", "jwks_url", "introspection_url"):
        if url := getattr(oidc, name):
            _require_tls(f"oidc.{name}", url)
    if not oidc.algorithms or not all(map(_ALGORITHMS.fullmatch, oidc.algorithms)):
        raise ProxyError('"oidc.algorithms" takes only public-key algorithms, such as RS256, ES256 and EdDSA')
    if (oidc.introspection_url or oidc.client_id or oidc.client_secret) and not (oidc.client_id and oidc.client_secret):
        raise ProxyError('introspection needs both "oidc.client_id" and "oidc.client_secret"')


def _require_tls(place: str, url: str) -> None:
    try:
        local = is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        local = False
    if not url.startswith("https://") and not (local and url.startswith("http://")):
        raise ProxyError(f'"{place}" must begin with https://', "tokens and keys travel over it")


def _check_limit(limit: Limit, place: str) -> None:
    if not limit.rate and limit.concurrency is None:
        raise ProxyError(f'"{place}" needs a "rate" or a "concurrency"')
    try:
        limit.calls_per_period()
    except ValueError:
        raise ProxyError(
            f'"{place}.rate" cannot be "{limit.rate}"', "write it as 10/s, 100/min, 500/h or 1000/day"
        ) from None


def _check_against_upstreams(settings: Settings) -> None:
    names = [*settings.upstreams, *RESERVED, HTTP_SOURCES]
    rules: list[Rule | Limit] = [*settings.policy, *settings.limits]
    for rule in rules:
        if not rule.namespace.strip() or (isinstance(rule, Limit) and not rule.tool.strip()):
            raise ProxyError("a rule or limit has an empty name, and would match nothing", 'for all, write "*"')
        if rule.namespace.lower().startswith("github:") and not rule.namespace.islower():
            raise ProxyError(f'"{rule.namespace}" would match nothing', "GitHub's namespaces are in lower case")
        # A misspelt name would leave the real upstream without its rule.
        if not any(fnmatchcase(name, rule.upstream) for name in names):
            raise ProxyError(
                f'a rule or limit is for "{rule.upstream}", and no upstream has that name',
                did_you_mean(rule.upstream, names),
            )
    for name, one in settings.upstreams.items():
        if one.forward_token and not (one.primary and one.url and one.transport != "sse"):
            raise ProxyError(f'forward_token is only for a primary on Streamable HTTP, which "{name}" is not')
        if one.forward_token and not (settings.oidc or settings.github):
            raise ProxyError('forward_token needs "oidc" or "github"', "the proxy's own tokens are never forwarded")
        if one.forward_token and (one.oauth or any(header.lower() == "authorization" for header in one.headers)):
            raise ProxyError(f'"{name}" has both forward_token and credentials of its own')
    url = next((one.url for one in settings.upstreams.values() if one.primary), None)
    for name in ("pass_paths", "ready_needs_primary"):
        if getattr(settings, name) and (not url or "${namespace}" in url):
            raise ProxyError(f"{name} needs a primary with a URL that is the same for all namespaces")
    if not all(pattern.startswith("/") for pattern in settings.pass_paths):
        raise ProxyError("each of pass_paths must begin with /")
