"""Stand-ins for an OIDC issuer, with real keys and introspection, and for GitHub's API."""

import asyncio
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.http_server import HttpServer

AUDIENCE = "https://mcp.example.com/mcp"


class Issuer(HttpServer):
    def __init__(self):
        super().__init__()
        self.keys = {"rsa": rsa.generate_private_key(65537, 2048), "ec": ec.generate_private_key(ec.SECP256R1())}
        self.opaque = {}
        self.trouble = None
        self.answering = asyncio.Event()
        self.answering.set()

    @property
    def name(self):
        return self.url.removesuffix("/mcp")

    def toml(self, more=""):
        return f'[oidc]\nissuer = "{self.name}"\naudience = "{AUDIENCE}"\n{more}\n'

    def claims(self, **changes):
        claims = {"iss": self.name, "aud": AUDIENCE, "sub": "ada", "exp": time.time() + 600} | changes
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, kid="rsa", **changes):
        return jwt.encode(self.claims(**changes), self.keys[kid], _algorithm(kid), {"kid": kid})

    async def handle(self, request):
        self.seen.append(request.path)
        await self.answering.wait()
        if self.trouble:
            return web.Response(**self.trouble)
        if request.path == "/.well-known/openid-configuration":
            urls = {"jwks_uri": f"{self.name}/keys", "introspection_endpoint": f"{self.name}/introspect"}
            return web.json_response({"issuer": self.name, **urls})
        if request.path == "/keys":
            keys = [
                jwt.get_algorithm_by_name(_algorithm(kid)).to_jwk(key.public_key(), as_dict=True) | {"kid": kid}
                for kid, key in self.keys.items()
            ]
            return web.json_response({"keys": keys})
        if request.headers.get("Authorization") != "Basic cHJveHk6c2VjcmV0":
            return web.json_response({"error": "invalid_client"}, status=401)
        claims = self.opaque.get((await request.post())["token"])
        return web.json_response({"active": True, **claims} if claims else {"active": False})


def _algorithm(kid):
    return "RS256" if kid == "rsa" else "ES256"


class GitHub(HttpServer):
    def __init__(self, accounts):
        """Each token's login, account number and state in the organisation `acme`."""
        super().__init__()
        self.accounts = accounts
        self.spent = False

    async def handle(self, request):
        self.seen.append(token := request.headers["Authorization"].removeprefix("Bearer "))
        if self.spent:
            headers = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time()) + 120)}
            return web.json_response({"message": "API rate limit exceeded"}, status=403, headers=headers)
        if token not in self.accounts:
            return web.json_response({"message": "Bad credentials"}, status=401)
        login, number, state = self.accounts[token]
        if request.path == "/user":
            return web.json_response({"login": login, "id": number})
        if state and request.path == "/user/memberships/orgs/acme":
            return web.json_response({"state": state, "role": "member"})
        return web.json_response({"message": "Not Found"}, status=404)
