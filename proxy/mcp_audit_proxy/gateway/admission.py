"""Decides, from the body alone, whether a frame goes on, to which upstream, and with which edits."""

import functools

import orjson
from msgspec import Struct
from multidict import CIMultiDict

from mcp_audit_proxy.gateway import binding, handles
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.conversations import Conversation
from mcp_audit_proxy.gateway.definitions import Definitions
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.guest import Guest
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol import methods, splice
from mcp_audit_proxy.protocol.frames import (
    FORBIDDEN,
    INVALID_PARAMS,
    INVALID_REQUEST,
    NAMESPACE_KEY,
    Frame,
    Refusal,
    fields,
)
from mcp_audit_proxy.protocol.headers import Mirrors, check_mirrored, encode_value
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.upstreams.base import Outbound, Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream

_MAX_NAME_LENGTH = 1024


class Route(Struct):
    """Where a frame is headed. Known before it is admitted, so that a refusal can say so too."""

    upstream: Upstream
    renamed: str | None = None
    """The name at the upstream, if it is not the one that the client used."""
    tool: str | None = None
    listed: bool = False
    mirrors: Mirrors | None = None
    withheld: bool = False


def conversation_of(endpoint: Endpoint, caller: Caller, frame: Frame | None = None) -> Conversation:
    """Check the caller's session id, and take from it the client's name and the default label."""
    identity = caller.identity
    if frame and frame.modern:
        caller.session_id = None
    host = endpoint.host_for(identity).name
    conversation, client = _open_session_id(identity.namespace, host, caller.session_id)
    if frame and (frame.modern or frame.method == "initialize"):
        client = methods.client_name(frame) or client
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
    if len(public) > _MAX_NAME_LENGTH:
        raise Refusal(INVALID_PARAMS, f"a name may have at most {_MAX_NAME_LENGTH} characters", 200)
    kind = "tools" if frame.method == "tools/call" else "prompts"
    upstream, name = endpoint.owner_of(kind, public)
    if isinstance(upstream, Guest):
        reached = endpoint.reaches(identity, upstream)
        name = await upstream.own_name(identity, kind, public) if reached else public.partition("__")[2]
    renamed = None if name == public else name
    if kind == "prompts":
        return Route(upstream, renamed)
    if isinstance(upstream, BuiltinUpstream):
        return Route(upstream, renamed, name, name in upstream.definitions)
    namespace = identity.namespace
    known = definitions.known.get((namespace.id, upstream.name)) or await definitions.recall(namespace, upstream.name)
    withheld = upstream.settings.pin and await definitions.awaits_approval(namespace, upstream, name)
    return Route(upstream, renamed, name, known.lists(name), known.mirrors.get(name), withheld)


def permit(endpoint: Endpoint, caller: Caller, to: Route, method: str | None) -> None:
    """Raise Refusal unless the caller's scopes and the policy let this through."""
    identity, upstream, policy = caller.identity, to.upstream, endpoint.policy
    if not policy.reaches(identity, upstream.name, scope := upstream.scope_for(identity.scopes, to.tool)):
        # A built-in also opens the session and holds the lists for a caller who may use only the guests.
        if to.tool is None and isinstance(upstream, BuiltinUpstream) and endpoint.guests_of(identity):
            return
        if scope in identity.scopes:
            raise Refusal(FORBIDDEN, f'this caller may not use "{upstream.name}"', 200 if to.tool else 403)
        refusal = Refusal(FORBIDDEN, f'this token lacks the scope "{scope}"', 403)
        refusal.lacking = scope
        raise refusal
    if method != "tools/call":
        if upstream.acts_as and not all(policy.allows(identity, upstream.name, tool) for tool in upstream.acts_as):
            raise Refusal(FORBIDDEN, f"this takes the tools {' and '.join(upstream.acts_as)}", 200)
        return
    if to.tool is None and (upstream.selective or policy.rules_for(identity, upstream.name)):
        raise Refusal(INVALID_PARAMS, '"name" must be a string', 200)
    if to.tool is not None and not policy.allows(identity, upstream.name, to.tool):
        raise Refusal(FORBIDDEN, "this caller may not use this tool", 200)
    if to.withheld:
        raise Refusal(FORBIDDEN, "this tool is withheld until it has been listed and an operator has approved it", 200)


def admit(caller: Caller, conversation: Conversation, frame: Frame, to: Route, *, recorded: bool) -> Outbound:
    """Raises Refusal."""
    if frame.id is None and frame.method in methods.STANDARD_CALLS:
        raise Refusal(INVALID_REQUEST, f'"{frame.method}" needs an id')
    upstream, namespace = to.upstream, caller.identity.namespace
    bound = upstream.bound_arguments(to.tool) if to.tool is not None and upstream.selective else ()
    # The client cannot mirror an argument that it was never shown.
    ours = [header for header, path in to.mirrors.items() if path[0] in bound] if to.mirrors and bound else ()
    if frame.modern and frame.id is not None:
        theirs = {} if upstream.speaks_http else {h: path for h, path in (to.mirrors or {}).items() if h not in ours}
        check_mirrored(frame, caller.headers, theirs)
    admitted = Outbound(caller.identity, conversation.session, caller.headers, frame, {})
    params: Edits = {}
    if NAMESPACE_KEY in frame.meta or (recorded and upstream.settings.send_namespace != "off"):
        params["_meta"] = {NAMESPACE_KEY: upstream.quoted_alias(namespace)}
    if frame.params.get("requestState") is not None:
        raw_state = splice.member(frame.raw, "params", "requestState")
        params["requestState"], admitted.parent = handles.unbind_state(namespace, upstream.name, raw_state)
    headers = dict.fromkeys(ours, upstream.alias(namespace)) if ours else {}
    if bound:
        params["arguments"] = binding.bind(frame, bound, upstream.alias(namespace))
    if to.renamed is not None:
        name: Edits = {"name": orjson.dumps(to.renamed)}
        params |= {"ref": name} if frame.method == "completion/complete" else name
        headers |= {"Mcp-Name": to.renamed} if "Mcp-Name" in caller.headers else {}
    if headers:
        admitted.headers = edited = CIMultiDict(caller.headers)
        edited.update({header: encode_value(value) for header, value in headers.items()})
    if params:
        admitted.edits["params"] = params
    return admitted
