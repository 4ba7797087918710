"""`${namespace}` in an upstream's settings. No name can climb out of a folder or collide by case."""

import re
from hashlib import sha256

from mcp_audit_proxy.settings import UpstreamSettings

PLACEHOLDER = "${namespace}"
_HARMLESS = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def fill(text: str, namespace: str) -> str:
    safe = namespace if _HARMLESS.fullmatch(namespace) else "_" + sha256(namespace.encode()).hexdigest()
    return text.replace(PLACEHOLDER, safe)


def is_templated(settings: UpstreamSettings) -> bool:
    texts = (settings.url, settings.command, settings.cwd, *settings.args)
    return any(PLACEHOLDER in (text or "") for text in (*texts, *settings.headers.values(), *settings.env.values()))
