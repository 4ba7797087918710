"""An OAuth issuer's tokens: JWTs by its published keys, and opaque ones by asking it (RFC 7662)."""

import asyncio
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import jwt
import structlog

from mcp_audit_proxy.access.identity import DEFAULT_SCOPES, SCOPES
from mcp_audit_proxy.access.sources import Grant, JsonClient, Unreachable
from mcp_audit_proxy.protocol.frames import fields
from mcp_audit_proxy.settings import OidcSettings
from mcp_audit_proxy.tasks import Tasks

log = structlog.get_logger()

_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
_OTHER_KIND = re.compile(r"(application/)?(id|refresh|rt|offline|logout|secevent)([_-]token)?(\+jwt)?", re.IGNORECASE)
# For clocks that disagree about when a token began. None is allowed at its end.
_SKEW_SECONDS = 60
# Anyone can send a token with an unknown key id, and must not make us hammer the issuer.
_REFETCH_SECONDS = 2
# How long keys outlast an issuer that cannot be reached.
_STALE_KEYS_SECONDS = 3600
# How long a caller waits for fresh keys when an older one would do.
_PATIENCE_SECONDS = 1


class Issuer:
    def __init__(self, settings: OidcSettings) -> None:
        self._settings = settings
        self._audiences = [settings.audience] if isinstance(settings.audience, str) else settings.audience
        self._http = JsonClient(settings.ca_file)
        self._metadata: Mapping[str, Any] = {}
        self._keys: list[Mapping[str, Any]] = []
        self._fetched_at = self._tried_at = self._paused_until = -float("inf")
        self._failure: Unreachable | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    def takes(self, secret: str) -> bool:
        return bool(_JWT.fullmatch(secret) or self._settings.client_id)

    async def check(self, secret: str) -> tuple[Grant | None, float]:
        if _JWT.fullmatch(secret):
            claims = await self._verify(secret)
            seconds = self._fetched_at + self._settings.recheck_seconds - time.monotonic()
        else:
            claims, seconds = await self._introspect(secret), self._settings.recheck_seconds
        return self._grant(claims) if claims else None, max(seconds, 1)

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._http.close()

    async def _verify(self, secret: str) -> Mapping[str, Any] | None:
        settings = self._settings
        try:
            header = jwt.get_unverified_header(secret)
            # The algorithm must be one that the operator chose, never merely one that the token names.
            if (algorithm := header.get("alg")) not in settings.algorithms:
                raise jwt.InvalidAlgorithmError("its algorithm is not allowed")
            for key in await self._keys_for(header.get("kid"), algorithm):
                with suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
                    claims = jwt.decode(
                        secret,
                        jwt.PyJWK(dict(key), algorithm),
                        [algorithm],
                        {"require": ["exp", "iss", "aud"]},
                        audience=self._audiences,
                        issuer=settings.issuer,
                        leeway=_SKEW_SECONDS,
                    )
                    if _is_other_kind(header, claims):
                        raise jwt.InvalidTokenError("it is not an access token")
                    return claims
            raise jwt.InvalidKeyError("it is not signed by a key of the issuer")
        except (jwt.PyJWTError, ValueError, OverflowError) as error:
            log.debug("a JWT was refused", reason=str(error))
            return None

    async def _keys_for(self, key_id: object, algorithm: str) -> list[Mapping[str, Any]]:
        def matching() -> list[Mapping[str, Any]]:
            named = (key for key in self._keys if key_id in (None, key.get("kid")))
            return [key for key in named if key.get("use", "sig") == "sig" and key.get("alg", algorithm) == algorithm]

        def due() -> bool:
            now = time.monotonic()
            old = now - self._fetched_at >= self._settings.recheck_seconds
            return (old or not matching()) and now - self._tried_at >= min(
                _REFETCH_SECONDS, self._settings.recheck_seconds
            )

        def usable() -> bool:
            return (
                bool(matching())
                and time.monotonic() - self._fetched_at <= self._settings.recheck_seconds + _STALE_KEYS_SECONDS
            )

        if due() and not self._fetching:
            self._fetching = self._tasks.spawn(self._fetch_keys())
        if self._fetching and not (usable() and self._failure):
            await asyncio.wait([self._fetching], timeout=_PATIENCE_SECONDS if usable() else None)
        if self._failure and not usable():
            raise Unreachable(str(self._failure))
        return matching() if usable() else []

    async def _fetch_keys(self) -> None:
        try:
            url = self._settings.jwks_url or await self._endpoint("jwks_uri")
            answer = await self._http.request("GET", url)
            if answer.status != 200 or not isinstance(keys := answer.body.get("keys"), list):
                raise Unreachable(f"{url} answered with HTTP {answer.status} and no keys")
            self._keys, self._fetched_at, self._failure = list(map(fields, keys)), time.monotonic(), None
        except Unreachable as error:
            self._failure, self._metadata = error, {}
        finally:
            self._tried_at, self._fetching = time.monotonic(), None

    async def _discover(self) -> Mapping[str, Any]:
        """An issuer may spread its endpoints over the documents of OIDC and of RFC 8414."""
        issuer = self._settings.issuer
        parts, found, named = urlsplit(issuer.rstrip("/")), dict[str, Any](), None
        needed = {"jwks_uri", *["introspection_endpoint"] * bool(self._settings.client_id)}
        known = (f"/.well-known/{name}{parts.path}" for name in ("oauth-authorization-server", "openid-configuration"))
        for path in dict.fromkeys((f"{parts.path}/.well-known/openid-configuration", *known)):
            if needed <= found.keys():
                break
            answer = await self._http.request("GET", parts._replace(path=path).geturl())
            named = answer.body.get("issuer", named)
            if answer.status == 200 and answer.body.get("issuer") == issuer:
                found = {**answer.body, **found}
        if not found:
            raise Unreachable(f'the metadata of "{issuer}" is missing, or names the issuer "{named}"')
        return found

    async def _endpoint(self, name: str) -> str:
        metadata = self._metadata = self._metadata or await self._discover()
        issuer = self._settings.issuer
        if not isinstance(url := metadata.get(name, ""), str) or not url.startswith(
            ("https://", f"{urlsplit(issuer).scheme}://")
        ):
            raise Unreachable(f'the metadata of "{issuer}" has no usable {name}')
        return url

    async def _introspect(self, secret: str) -> Mapping[str, Any] | None:
        settings = self._settings
        if (pause := self._paused_until - time.monotonic()) > 0:
            raise Unreachable("the issuer has asked us to wait", pause)
        url = settings.introspection_url or await self._endpoint("introspection_endpoint")
        us = aiohttp.encode_basic_auth(
            quote(settings.client_id or "", safe=""), quote(settings.client_secret or "", safe="")
        )
        form = {"token": secret, "token_type_hint": "access_token"}
        answer = await self._http.request("POST", url, data=form, headers={"Authorization": us})
        if answer.status != 200 or "active" not in answer.body:
            error = Unreachable(f"{url} answered with HTTP {answer.status}", answer.retry_seconds)
            self._paused_until = time.monotonic() + error.retry_seconds * (answer.status == 429)
            raise error
        claims, audience = answer.body, answer.body.get("aud")
        for_us = any(one in self._audiences for one in (audience if isinstance(audience, list) else [audience]))
        # Issuers also call a refresh token active, and it must not open anything.
        opens = str(claims.get("token_use") or claims.get("token_type", "bearer")).lower() in (
            "bearer",
            "access_token",
            "access",
        )
        if claims["active"] is True and for_us and opens and claims.get("iss", settings.issuer) == settings.issuer:
            return claims
        log.debug("an opaque token was refused", active=claims["active"], audience=audience)
        return None

    def _grant(self, claims: Mapping[str, Any]) -> Grant | None:
        settings = self._settings
        name, expires = _claim(claims, settings.namespace_claim), claims.get("exp")
        # Anyone can give an address that is not theirs, until it has been verified.
        unverified = settings.namespace_claim == "email" and claims.get("email_verified") in (False, "false")
        if type(name) not in (str, int) or name == "" or unverified or not isinstance(expires, int | float | None):
            log.debug("a token was refused", reason=f'it has no usable "{settings.namespace_claim}" or "exp"')
            return None
        scopes = frozenset(DEFAULT_SCOPES)
        if settings.scopes_claim:
            granted = _claim(claims, settings.scopes_claim)
            words = granted.split() if isinstance(granted, str) else granted if isinstance(granted, list) else ()
            scopes = frozenset(scope for scope in SCOPES if settings.scope_prefix + scope in words)
        principal = str(claims.get("sub") or claims.get("client_id") or name)
        expires_us = None if expires is None else int(min(expires, 1e12) * 1e6)
        return Grant(
            f"{settings.namespace_prefix}{name}",
            principal,
            scopes,
            expires_us,
            (settings.issuer, *settings.former_issuers),
            settings.authority,
        )


def _is_other_kind(header: Mapping[str, Any], claims: Mapping[str, Any]) -> bool:
    """An issuer signs its ID, refresh and logout tokens with the same keys."""
    kinds = (header.get("typ"), claims.get("typ"), claims.get("token_use"))
    return "events" in claims or any(_OTHER_KIND.fullmatch(str(kind)) for kind in kinds)


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A claim's own name may hold dots, as a URL does. Otherwise they lead into objects."""
    value: Any = claims
    for step in [name] if name in claims else name.split("."):
        value = fields(value).get(step)
    return value
