"""A bound argument is set by the proxy to the caller's namespace, and hidden from the tool's schema."""

from collections.abc import Sequence

import orjson

from mcp_audit_proxy.protocol import frames, splice
from mcp_audit_proxy.protocol.frames import INVALID_REQUEST, Frame, Refusal, fields
from mcp_audit_proxy.protocol.splice import Edits


def bind(request: Frame, names: Sequence[str], alias: str) -> Edits:
    """The edits to a call's arguments. Raises Refusal."""
    given, folded = request.params.get("arguments"), {name.casefold() for name in names}
    if given is not None and type(given) is not dict:
        raise Refusal(INVALID_REQUEST, '"arguments" must be an object')
    if any(key not in names and key.casefold() in folded for key in given or ()):
        raise Refusal(INVALID_REQUEST, "an argument differs only in case from one that the proxy sets")
    return dict.fromkeys(names, orjson.dumps(alias))


def hide(definition: bytes, names: Sequence[str]) -> bytes:
    schema = fields(fields(frames.load(definition)).get("inputSchema"))
    edits: Edits = {}
    if fields(schema.get("properties")).keys() & names:
        edits["properties"] = dict.fromkeys(names)
    if isinstance(required := schema.get("required"), list) and any(name in required for name in names):
        edits["required"] = orjson.dumps([name for name in required if isinstance(name, str) and name not in names])
    return splice.edit(definition, {"inputSchema": edits}) if edits else definition
