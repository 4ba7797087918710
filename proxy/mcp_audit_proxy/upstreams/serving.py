"""The duties of an HTTP server, which fall to the proxy when the upstream is not one."""

import re

from mcp_audit_proxy.protocol.frames import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_CAPABILITY,
    UNSUPPORTED_VERSION,
    VERSION_KEY,
    Frame,
    Refusal,
)
from mcp_audit_proxy.protocol.methods import CAPABILITIES_KEY, MODERN_VERSION
from mcp_audit_proxy.upstreams.base import Outbound

# A server and its client may have agreed on one that we do not know.
_VERSION = re.compile(r"20(2[4-9]|[3-9]\d)-\d\d-\d\d|(?i:draft).*")
_MODERN_STATUS = {HEADER_MISMATCH: 400, MISSING_CAPABILITY: 400, UNSUPPORTED_VERSION: 400, METHOD_NOT_FOUND: 404}


def check_envelope(outbound: Outbound) -> None:
    """Refuse a request that claims the modern era and lacks what that era requires."""
    frame = outbound.frame
    if frame.modern:
        complete = CAPABILITIES_KEY in frame.meta
    else:
        version = outbound.headers.get("MCP-Protocol-Version")
        if version is not None and not _VERSION.fullmatch(version):
            raise Refusal(INVALID_REQUEST, "the MCP-Protocol-Version header names no version of MCP")
        complete = outbound.session is not None or (version or "") < MODERN_VERSION
    if not complete:
        raise Refusal(INVALID_PARAMS, f'"_meta" must hold "{VERSION_KEY}" and "{CAPABILITIES_KEY}"')
    if frame.modern and frame.method == "initialize":
        raise Refusal(METHOD_NOT_FOUND, "Method not found", 404)


def status_for(request: Frame, response: Frame) -> int:
    return _MODERN_STATUS.get(response.error_code or 0, 200) if request.modern else 200
