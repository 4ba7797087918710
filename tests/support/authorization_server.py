"""An OAuth server on loopback that holds clients to the rules: PKCE, and refresh tokens that work once."""

import base64
import hashlib
import secrets

from aiohttp import web
from aiohttp.test_utils import TestServer
from yarl import URL


class AuthorizationServer:
    """It is also the MCP server's host: /mcp is answered by `mcp`, to holders of a live token."""

    def __init__(self, mcp, lifetime=3600):
        self.lifetime = lifetime
        self.live, self.refresh_tokens, self.codes, self.grants = set(), set(), {}, []
        self.issued = []
        self._mcp = mcp
        app = web.Application()
        app.router.add_route("*", "/mcp", self._resource)
        app.router.add_get("/.well-known/oauth-protected-resource/mcp", self._resource_metadata)
        app.router.add_get("/.well-known/oauth-authorization-server", self._metadata)
        app.router.add_post("/register", self._register)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        self._server = TestServer(app)

    async def __aenter__(self):
        await self._server.start_server()
        self.issuer = f"http://127.0.0.1:{self._server.port}"
        self.url = f"{self.issuer}/mcp"
        return self

    async def __aexit__(self, *_):
        await self._server.close()

    async def _resource(self, request):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in self.live:
            return await self._mcp.handle(request)
        challenge = f'Bearer resource_metadata="{self.issuer}/.well-known/oauth-protected-resource/mcp"'
        return web.Response(status=401, headers={"WWW-Authenticate": challenge})

    async def _resource_metadata(self, request):
        return web.json_response({"resource": self.url, "authorization_servers": [self.issuer]})

    async def _metadata(self, request):
        return web.json_response(
            {
                "issuer": self.issuer,
                "authorization_endpoint": f"{self.issuer}/authorize",
                "token_endpoint": f"{self.issuer}/token",
                "registration_endpoint": f"{self.issuer}/register",
                "response_types_supported": ["code"],
                "grant_types_supported": ["authorization_code", "refresh_token", "client_credentials"],
                "code_challenge_methods_supported": ["S256"],
                "token_endpoint_auth_methods_supported": ["none", "client_secret_basic"],
            }
        )

    async def _register(self, request):
        return web.json_response(await request.json() | {"client_id": "registered"}, status=201)

    async def _authorize(self, request):
        query = request.query
        assert (query["code_challenge_method"], query["resource"]) == ("S256", self.url)
        self.codes[code := secrets.token_hex()] = query["code_challenge"]
        raise web.HTTPFound(URL(query["redirect_uri"]).update_query(code=code, state=query["state"]))

    async def _token(self, request):
        form = await request.post()
        grant = form["grant_type"]
        if grant == "authorization_code":
            challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            good = self.codes.pop(form["code"], None) == challenge.decode().rstrip("=")
        elif grant == "refresh_token":
            good = form["refresh_token"] in self.refresh_tokens
            self.refresh_tokens.clear()
        else:
            good = request.headers.get("Authorization") == f"Basic {base64.b64encode(b'robot:s3cret').decode()}"
        self.grants.append(grant if good else "refused")
        if not good:
            return web.json_response({"error": "invalid_grant"}, status=400)
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.live.add(access)
        self.refresh_tokens.add(refresh)
        self.issued += [access, refresh]
        tokens = {"access_token": access, "token_type": "Bearer", "expires_in": self.lifetime}
        return web.json_response(tokens | ({} if grant == "client_credentials" else {"refresh_token": refresh}))
