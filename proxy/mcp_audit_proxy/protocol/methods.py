"""What MCP's methods mean to an audit, in both eras.

The legacy era (to 2025-11-25) opens with `initialize` and may keep a session. The modern era
(from 2026-07-28) has neither: each request carries its version in `_meta`.
"""

from mcp_audit_proxy import __version__
from mcp_audit_proxy.protocol.frames import VERSION_KEY, Frame, fields

LEGACY_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
MODERN_VERSION = "2026-07-28"

CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

IMPLEMENTATION = {"name": "mcp-audit-proxy", "version": __version__}

OWN_META = {VERSION_KEY: MODERN_VERSION, CAPABILITIES_KEY: {}, CLIENT_KEY: IMPLEMENTATION}
"""What a modern request says when the proxy is its client."""
TRACE_HEADERS = ("traceparent", "tracestate", "baggage")

LISTS = ("tools", "prompts")
"""What guests add to."""
CHANGE_FILTERS = {f"notifications/{kind}/list_changed": f"{kind}ListChanged" for kind in LISTS}
"""The notice of each list's change, and the key by which a modern client asks for it."""
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"

ABOUT_TASKS = frozenset({"tasks/get", "tasks/result", "tasks/update", "tasks/cancel", "subscriptions/listen"})

OPENINGS = frozenset({"initialize", "server/discover"})

UNRECORDED = OPENINGS | {
    *("ping", "completion/complete", "logging/setLevel"),
    *("tools/list", "prompts/list", "resources/list", "resources/templates/list", "tasks/list"),
    *("resources/subscribe", "resources/unsubscribe", "subscriptions/listen"),
}
"""Every other request is recorded, so a method that we have never heard of is too."""

STANDARD_CALLS = frozenset(
    {"tools/call", "resources/read", "prompts/get", "tasks/get", "tasks/result", "tasks/update", "tasks/cancel"}
)

STANDARD = (
    UNRECORDED
    | STANDARD_CALLS
    | {"elicitation/create", "sampling/createMessage", "roots/list", "notifications/cancelled"}
)
"""Names that no caller chose, and which a leaf may therefore hold."""

OUTCOMES = ("ok", "tool_error", "error", "denied", "cancelled", "input_required", "task", "unknown", "pending")


def outcome_of(response: Frame) -> str:
    if response.value.get("error") is not None:
        return "error"
    result = response.result
    kind = result.get("resultType")
    if kind == "input_required":
        return "input_required"
    if kind == "task" or ("task" in result and "content" not in result and "taskId" in fields(result["task"])):
        return "task"
    return "tool_error" if result.get("isError") is True else "ok"


def client_name(request: Frame) -> str | None:
    """The name and version that a client gives in `initialize` or in a modern request."""
    info = request.meta.get(CLIENT_KEY) or request.params.get("clientInfo")
    if type(info) is not dict or type(name := info.get("name")) is not str:
        return None
    return (f"{name} {version}" if (version := info.get("version")) else name)[:80]
