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
from mcp_audit_proxy.gateway.guest import Guest
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol import methods, splice
from mcp_audit_proxy.protocol.frames import FORBIDDEN, INVALID_REQUEST, NAMESPACE_KEY, Frame, Refusal, fields
from mcp_audit_proxy.protocol.headers import Mirrors, check_mirrored, encode_value
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream


class Route(Struct):
    """Where a frame is headed. Known before it is admitted, so that a refusal can say so too."""

    upstream: Upstream
    renamed: str | None = None
    """The name at the upstream, if it is not the one that the client used."""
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
    identity, named = caller.identity, frame.params
    if frame.method == "completion/complete" and fields(named.get("ref")).get("type") == "ref/prompt":
        named = named["ref"]
    elif frame.method != "tools/call" and frame.method != "prompts/get":
        return Route(endpoint.host_for(identity))
    if type(public := named.get("name")) is not str:
        return Route(endpoint.host_for(identity))
    kind = "tools" if frame.method == "tools/call" else "prompts"
    upstream, name = endpoint.owner_of(kind, public)
    if isinstance(upstream, Guest) and upstream.scope in identity.scopes:
        name = await upstream.own_name(identity, kind, public)
    renamed = None if name == public else name
    if kind == "prompts":
        return Route(upstream, renamed)
    if isinstance(upstream, BuiltinUpstream):
        return Route(upstream, renamed, name, name in upstream.definitions)
    known = await definitions.recall(identity.namespace, upstream.name)
    return Route(upstream, renamed, name, known.lists(name), None if upstream.speaks_http else known.mirrors.get(name))


def require_scope(endpoint: Endpoint, caller: Caller, to: Route) -> None:
    if to.upstream.scope not in caller.identity.scopes:
        frames_guests = isinstance(to.upstream, BuiltinUpstream) and endpoint.guests_of(caller.identity)
        # A built-in primary also opens the session and holds the lists for a caller who may use only the guests.
        if to.tool is not None or not frames_guests:
            raise Refusal(FORBIDDEN, f'this token lacks the scope "{to.upstream.scope}"', 403)


def admit(caller: Caller, frame: Frame, to: Route, *, recorded: bool) -> Admitted:
    """Raises Refusal."""
    if to.upstream.restricted and frame.method == "tools/call" and not (to.tool and to.upstream.allows(to.tool)):
        raise Refusal(FORBIDDEN, "this tool may not be called through the proxy", 200)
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
    if to.renamed is not None:
        name: Edits = {"name": orjson.dumps(to.renamed)}
        params |= {"ref": name} if frame.method == "completion/complete" else name
        if "Mcp-Name" in caller.headers:
            admitted.headers = headers = CIMultiDict(caller.headers)
            headers["Mcp-Name"] = encode_value(to.renamed)
    if params:
        admitted.edits["params"] = params
    return admitted
