"""What the gateway asks of any upstream.

The interface is Streamable HTTP without the HTTP: post a frame, listen to a session, end it.
An upstream that is not itself an HTTP server plays that part.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from mcp_audit_proxy.access.identity import Identity
from mcp_audit_proxy.access.policy import names_tool
from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol.frames import UPSTREAM_FAILED, Frame, Refusal
from mcp_audit_proxy.protocol.splice import Edits
from mcp_audit_proxy.protocol.sse import Event
from mcp_audit_proxy.settings import ToolSettings, UpstreamSettings
from mcp_audit_proxy.upstreams import template


class Message(Struct):
    """Something that an upstream sent, as it was received."""

    frame: Frame | None
    """None for what only keeps a stream alive or resumable."""
    edits: Edits = {}
    """What must change before the client sees the frame, such as an id that was mapped."""
    event: Event | None = None


class Stream(Protocol):
    async def next(self) -> Message | None:
        """Return None at the end. Raises Failure."""

    def close(self) -> None: ...


class Reply(Struct):
    """At most one of `message`, `stream` and `body` is set."""

    status: int = 200
    message: Message | None = None
    stream: Stream | None = None
    body: bytes = b""
    """An answer that is not JSON-RPC, such as an HTTP error page."""
    headers: Sequence[tuple[str, str]] = ()
    session: str | None = None
    lone: bool = False
    """The stream will bring one message and nothing else, so it can still be answered as JSON."""


class Sender(Struct):
    identity: Identity
    session: str | None
    """The upstream's own id for the session."""
    headers: Mapping[str, str]


class Outbound(Sender):
    frame: Frame
    edits: Edits
    parent: str | None = None
    """The call whose input request this one answers."""
    call_id: str | None = None
    label: str | None = None
    on_late_answer: Callable[[Message], None] | None = None
    """Receives a response that arrives after its reply was abandoned."""


class Failure(Refusal):
    """An upstream gave no usable answer. The message is shown to clients, so it names no host or path."""

    def __init__(self, message: str, *, ran: bool, withheld: bytes | None = None) -> None:
        # Load balancers repeat a request after a 5xx, which must not happen to one that may have run.
        super().__init__(UPSTREAM_FAILED, message + ("; the call may have run" if ran else ""), 200 if ran else 502)
        self.ran = ran
        self.withheld = withheld
        """Set if an answer came that could not be read: its bytes, or none if they were too many."""


def unreadable(upstream: str, why: Refusal, evidence: bytes = b"") -> Failure:
    return Failure(f'the answer of upstream "{upstream}" is withheld: {why}', ran=True, withheld=evidence)


class Upstream:
    scope = "call"
    """What a token needs to use this upstream."""
    speaks_http = False
    """If so it checks mirrored headers itself, and all tenants reach it as one client."""
    interruptible = True
    is_guest = False
    acts_as: Sequence[str] = ()
    """Tools that a caller must be allowed, for any request."""
    trouble: str | None = None
    """Why the last request could not be delivered, if it could not."""

    def __init__(self, name: str, settings: UpstreamSettings) -> None:
        self.name = name
        self.settings = settings
        self.timeout_seconds = settings.timeout_seconds
        self.per_namespace = template.is_templated(settings)
        """Whether each namespace reaches a different server."""
        self.selective = settings.pin or bool(settings.tools)
        """Whether it matters here which tool is called."""
        self.hides_some_frames = "digest" in (settings.payloads, *(tool.payloads for tool in settings.tools.values()))

    @property
    def shared(self) -> bool:
        """Whether all namespaces reach one server, to which they may look alike."""
        return self.speaks_http and not self.per_namespace

    @property
    def children(self) -> int:
        return 0

    def scope_for(self, scopes: Collection[str], tool: str | None = None) -> str:
        """The scope that a tool takes; without one, the scope by which a caller with `scopes` might get in at all."""
        return self.scope

    def alias(self, namespace: Namespace) -> str:
        """The namespace as this upstream may know it. An opaque one differs from upstream to upstream."""
        if self.settings.send_namespace == "name":
            return namespace.name
        return namespace.mac(b"alias\0" + self.name.encode()).hex()

    def quoted_alias(self, namespace: Namespace) -> bytes | None:
        """As JSON text, or None if the upstream is not to be told."""
        if self.settings.send_namespace == "name":
            return namespace.quoted_name
        return None if self.settings.send_namespace == "off" else f'"{self.alias(namespace)}"'.encode()

    def bound_arguments(self, tool: str) -> list[str]:
        return [one.bind for one in self._settings_of(tool) if one.bind]

    def hides_frames_of(self, method: str | None, tool: str | None) -> bool:
        """Is only a digest kept of these frames? What may belong to any tool is hidden if some tool's are."""
        if tool is None and method not in ("resources/read", "prompts/get"):
            return self.hides_some_frames
        chosen = [one.payloads for one in self._settings_of(tool) if one.payloads] if tool else []
        return "digest" in (chosen or [self.settings.payloads])

    def _settings_of(self, tool: str) -> list[ToolSettings]:
        return [one for pattern, one in self.settings.tools.items() if names_tool(pattern, self.name, tool)]

    async def send(self, outbound: Outbound) -> Reply:
        """Deliver one frame, at most once. Raises Refusal if it was not delivered, Failure if that is unknown."""
        raise NotImplementedError

    async def listen(self, sender: Sender) -> Reply:
        """Open or resume a session's stream of messages that answer no request."""
        return Reply(405, headers=[("Allow", "POST")])

    async def end_session(self, sender: Sender) -> Reply:
        return Reply(405, headers=[("Allow", "POST")])

    def dismiss(self, namespace_ids: Collection[str]) -> None:
        """Stop the processes of namespaces that have been erased."""

    async def close(self) -> None:
        """Release every connection and process."""
