"""Decides, from the body alone, whether a frame goes on, to which upstream, and with which edits."""

from collections.abc import Sequence

import orjson
from msgspec import Struct
from multidict import CIMultiDict

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.gateway import binding, handles
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.conversations import Conversation
from mcp_audit_proxy.gateway.definitions import Definitions
from mcp_audit_proxy.gateway.endpoint import Endpoint
from mcp_audit_proxy.gateway.guest import Guest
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
from mcp_audit_proxy.settings import Limit
from mcp_audit_proxy.upstreams.base import Outbound, Upstream
from mcp_audit_proxy.upstreams.builtin import BuiltinUpstream

_MAX_NAME_LENGTH = 1024
_MAX_CLEARANCES = 8192
_NAMED_KINDS: dict[str | None, str] = {"tools/call": "tools", "prompts/get": "prompts"}


class Route(Struct):
    """Where a frame is headed. Known before it is admitted, so that a refusal can say so too."""

    upstream: Upstream
    renamed: str | None = None
    """The name at the upstream, if it is not the one that the client used."""
    tool: str | None = None
    listed: bool = False
    mirrors: Mirrors | None = None
    withheld: bool = False


class Clearance(Struct):
    """What follows from who calls what, and so holds for the next frame like it."""

    conversation: Conversation
    client: str | None
    limits: Sequence[Limit]


def conversation_of(endpoint: Endpoint, caller: Caller) -> Conversation:
    """Check the caller's session id, and take from it the client's name and the default label."""
    conversation, client = _open_session_id(endpoint, caller.identity, caller.session_id)
    caller.client, caller.label = client or caller.client, caller.label or caller.session_id
    return conversation


def clear(endpoint: Endpoint, caller: Caller, frame: Frame, to: Route) -> Clearance:
    """As `conversation_of` and `permit` together, for a frame. Raises Refusal."""
    named = None
    if frame.modern or frame.method == "initialize":
        caller.client = (named := methods.client_name(frame)) or caller.client
        caller.session_id = None if frame.modern else caller.session_id
    identity, calls = caller.identity, frame.method == "tools/call"
    if not (cleared := endpoint.clearances.get(key := (identity, caller.session_id, to.upstream, to.tool, calls))):
        conversation, client = _open_session_id(endpoint, identity, caller.session_id)
        permit(endpoint, identity, to.upstream, to.tool, calls=calls)
        limits = endpoint.policy.limits_for(identity, to.upstream.name, to.tool or "")
        if len(endpoint.clearances) >= _MAX_CLEARANCES:
            endpoint.clearances.clear()
        endpoint.clearances[key] = cleared = Clearance(conversation, client, limits)
    caller.client, caller.label = named or cleared.client or caller.client, caller.label or caller.session_id
    if to.withheld:
        raise Refusal(FORBIDDEN, "this tool is withheld until it has been listed and an operator has approved it", 200)
    return cleared


def _open_session_id(endpoint: Endpoint, identity: Identity, session_id: str | None) -> tuple[Conversation, str | None]:
    namespace, host = identity.namespace, endpoint.host_for(identity).name
    session, client = (None, None) if session_id is None else handles.unbind_session(namespace, host, session_id)
    return Conversation(namespace.id, host, session), client


async def route(endpoint: Endpoint, definitions: Definitions, caller: Caller, frame: Frame) -> Route:
    identity, named, kind = caller.identity, frame.params, _NAMED_KINDS.get(frame.method)
    if frame.method == "completion/complete" and fields(named.get("ref")).get("type") == "ref/prompt":
        named, kind = named["ref"], "prompts"
    if not kind or type(public := named.get("name")) is not str:
        return Route(endpoint.host_for(identity))
    if len(public) > _MAX_NAME_LENGTH:
        raise Refusal(INVALID_PARAMS, f"a name may have at most {_MAX_NAME_LENGTH} characters", 200)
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


def permit(endpoint: Endpoint, identity: Identity, upstream: Upstream, tool: str | None, *, calls: bool) -> None:
    """Raise Refusal unless the caller's scopes and the policy let this through. `calls` is for `tools/call`."""
    policy = endpoint.policy
    if not policy.reaches(identity, upstream.name, scope := upstream.scope_for(identity.scopes, tool)):
        # A built-in also opens the session and holds the lists for a caller who may use only the guests.
        if tool is None and isinstance(upstream, BuiltinUpstream) and endpoint.guests_of(identity):
            return
        if scope in identity.scopes:
            raise Refusal(FORBIDDEN, f'this caller may not use "{upstream.name}"', 200 if tool else 403)
        refusal = Refusal(FORBIDDEN, f'this token lacks the scope "{scope}"', 403)
        refusal.lacking = scope
        raise refusal
    if not calls:
        if not all(policy.allows(identity, upstream.name, needed) for needed in upstream.acts_as):
            raise Refusal(FORBIDDEN, f"this takes the tools {' and '.join(upstream.acts_as)}", 200)
    elif tool is None and (upstream.selective or policy.rules_for(identity, upstream.name)):
        raise Refusal(INVALID_PARAMS, '"name" must be a string', 200)
    elif tool is not None and not policy.allows(identity, upstream.name, tool):
        raise Refusal(FORBIDDEN, "this caller may not use this tool", 200)


def admit(caller: Caller, conversation: Conversation, frame: Frame, to: Route, *, recorded: bool) -> Outbound:
    """Raises Refusal."""
    if frame.id is None and frame.method in methods.STANDARD_CALLS:
        raise Refusal(INVALID_REQUEST, f'"{frame.method}" needs an id')
    upstream, namespace = to.upstream, caller.identity.namespace
    bound = upstream.bound_arguments(to.tool) if upstream.selective and to.tool is not None else ()
    if frame.modern and frame.id is not None:
        # The client cannot mirror an argument that it was never shown.
        checked = None if upstream.speaks_http else to.mirrors
        theirs = {header: path for header, path in checked.items() if path[0] not in bound} if checked else {}
        check_mirrored(frame, caller.headers, theirs)
    admitted = Outbound(caller.identity, conversation.session, caller.headers, frame, {})
    params: Edits = {}
    if (recorded and upstream.settings.send_namespace != "off") or NAMESPACE_KEY in frame.meta:
        params["_meta"] = {NAMESPACE_KEY: upstream.quoted_alias(namespace)}
    if frame.params.get("requestState") is not None:
        raw_state = splice.member(frame.raw, "params", "requestState")
        params["requestState"], admitted.parent = handles.unbind_state(namespace, upstream.name, raw_state)
    if bound or to.renamed is not None:
        params |= _rewrite(admitted, to, bound)
    if params:
        admitted.edits["params"] = params
    return admitted


def _rewrite(admitted: Outbound, to: Route, bound: Sequence[str]) -> Edits:
    """Return the edits that bind arguments and rename, and make the headers that mirror those agree."""
    frame, alias = admitted.frame, to.upstream.alias(admitted.identity.namespace)
    params: Edits = {"arguments": binding.bind(frame, bound, alias)} if bound else {}
    headers = {header: alias for header, path in (to.mirrors or {}).items() if path[0] in bound}
    if to.renamed is not None:
        name: Edits = {"name": orjson.dumps(to.renamed)}
        params |= {"ref": name} if frame.method == "completion/complete" else name
        headers |= {"Mcp-Name": to.renamed} if "Mcp-Name" in admitted.headers else {}
    if headers:
        admitted.headers = edited = CIMultiDict(admitted.headers)
        edited.update({header: encode_value(value) for header, value in headers.items()})
    return params
