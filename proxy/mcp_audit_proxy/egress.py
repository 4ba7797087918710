"""Where a connection to another machine has to go first."""

import functools
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from mcp_audit_proxy.hosts import is_loopback


@functools.lru_cache(maxsize=1024)
def proxy_for(url: URL) -> str | None:
    """`HTTPS_PROXY` and `NO_PROXY`. aiohttp's `trust_env` would also send passwords from `.netrc`."""
    host = url.host or ""
    direct = url.scheme != "https" or is_loopback(host) or proxy_bypass(f"{host}:{url.port}")
    if direct or not (proxy := getproxies().get("https")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
