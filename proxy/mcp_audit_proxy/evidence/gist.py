"""The start of what a frame says, for a listing."""

from contextlib import suppress

import orjson

from mcp_audit_proxy.evidence.masking import BEYOND, mask_start
from mcp_audit_proxy.protocol.frames import fields

# Parsing more would hold up calls.
_MAX_PARSED_BYTES = 256 << 10


def gist(frame: bytes, length: int) -> str | None:
    """Without its envelope, and with credentials masked."""
    text = frame[: length + BEYOND].decode(errors="replace")
    with suppress(ValueError, TypeError):
        whole = fields(orjson.loads(frame[:_MAX_PARSED_BYTES]))
        said = next((whole[name] for name in ("params", "result", "error") if name in whole), text)
        match said:
            case {"content": [{"text": inner}]} | {"arguments": inner}:
                said = inner
        text = said if isinstance(said, str) else orjson.dumps(said).decode()
    return mask_start(text, length) or None
