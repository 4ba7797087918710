"""Decides, from the body alone, whether a frame goes on, to which upstream, and with which edits."""

import functools
from collections.abc import Mapping

import orjson
from msgspec import Struct
from multidict import CIMultiDict

from mcp_audit_proxy.gateway import handles
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.conversations import Conversation
from mcp_audit_proxy.gateway.definitions import Definitions
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol import methods, splice
from mcp_audit_proxy.protocol.frames import FORBIDDEN, INVALID_REQUEST, NAMESPACE_KEY, Frame, Refusal
from mcp_audit_proxy.protocol.headers import Mirrors, check_mirrored, encode_value
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream


class Route(Struct):
    """Where a frame is headed. Known before it is admitted, so that a refusal can say so too."""

    upstream: Upstream
    tool: str | None = None
    listed: bool = False
    mirrors: Mirrors | None = None


class Admitted(Struct):
    edits: Edits
    headers: Mapping[str, str]
    parent: str | None = None
    """The call whose input request this one answers."""


def conversation_of(endpoint: Endpoint, caller: Caller) -> Conversation:
    """Check the caller's session id, and take from it the client's name and the default label."""
    identity = caller.identity
    host = endpoint.host_for(identity).name
    conversation, client = _open_session_id(identity.namespace, host, caller.session_id)
    caller.client = client or caller.client
    caller.label = caller.label or caller.session_id
    return conversation


@functools.lru_cache(maxsize=4096)
def _open_session_id(namespace: Namespace, host: str, session_id: str | None) -> tuple[Conversation, str | None]:
    session, client = (None, None) if session_id is None else handles.unbind_session(namespace, host, session_id)
    return Conversation(namespace.id, host, session), client


async def route(endpoint: Endpoint, definitions: Definitions, caller: Caller, frame: Frame) -> Route:
    if frame.method != "tools/call" or type(public := frame.params.get("name")) is not str:
        return Route(endpoint.host_for(caller.identity))
    upstream, tool = endpoint.owner_of(public)
    if isinstance(upstream, BuiltinUpstream):
        return Route(upstream, tool, tool in upstream.definitions)
    known = await definitions.recall(caller.identity.namespace, upstream.name)
    return Route(upstream, tool, known.lists(tool), None if upstream.speaks_http else known.mirrors.get(tool))


def require_scope(caller: Caller, upstream: Upstream) -> None:
    if upstream.scope not in caller.identity.scopes:
        raise Refusal(FORBIDDEN, f'this token lacks the scope "{upstream.scope}"', 403)


def admit(caller: Caller, frame: Frame, to: Route, *, recorded: bool) -> Admitted:
    """Raises Refusal."""
    require_scope(caller, to.upstream)
    if frame.id is None and frame.method in methods.STANDARD_CALLS:
        raise Refusal(INVALID_REQUEST, f'"{frame.method}" needs an id')
    if frame.id is not None and frame.modern:
        check_mirrored(frame, caller.headers, to.mirrors or {})
    namespace = caller.identity.namespace
    admitted = Admitted({}, caller.headers)
    params: Edits = {}
    if recorded or NAMESPACE_KEY in frame.meta:
        params["_meta"] = {NAMESPACE_KEY: namespace.quoted_name}
    if frame.params.get("requestState") is not None:
        raw_state = splice.member(frame.raw, "params", "requestState")
        params["requestState"], admitted.parent = handles.unbind_state(namespace, to.upstream.name, raw_state)
    if to.tool is not None and to.tool != frame.params["name"]:
        params["name"] = orjson.dumps(to.tool)
        if "Mcp-Name" in caller.headers:
            admitted.headers = headers = CIMultiDict(caller.headers)
            headers["Mcp-Name"] = encode_value(to.tool)
    if params:
        admitted.edits["params"] = params
    return admitted
