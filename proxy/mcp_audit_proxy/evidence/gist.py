"""The start of what a frame says, for a listing."""

from contextlib import suppress

import orjson

from mcp_audit_proxy.evidence.masking import BEYOND, mask_start
from mcp_audit_proxy.protocol.frames import fields


def gist(frame: bytes, length: int) -> str | None:
    """Without its envelope, and with credentials masked."""
    said: object = frame[: length + BEYOND].decode(errors="replace")
    with suppress(ValueError):
        whole = fields(orjson.loads(frame))
        said = next((whole[name] for name in ("params", "result", "error") if name in whole), said)
        match said:
            case {"content": [{"text": inner}]} | {"arguments": inner}:
                said = inner
    return mask_start(said if isinstance(said, str) else orjson.dumps(said).decode(), length) or None
