"""Session ids and `requestState` are bound to a namespace and an upstream by a MAC.

Behind one credential every tenant looks alike to an upstream, so this is what keeps them apart.
Nothing is stored, and any replica can check them.
"""

import hmac
import json
from base64 import urlsafe_b64decode, urlsafe_b64encode

from mcp_audit_proxy.ledger.cipher import Namespace
from mcp_audit_proxy.protocol.frames import INVALID_PARAMS, UNKNOWN_SESSION, Refusal


def _mac(namespace: Namespace, purpose: str, upstream: str, text: str) -> str:
    return namespace.mac(f"{purpose}\0{upstream}\0{text}".encode(errors="surrogatepass")).hex()


def _bind(namespace: Namespace, purpose: str, upstream: str, note: str, handle: str) -> str:
    text = f"{note}.{handle}"
    return f"{_mac(namespace, purpose, upstream, text)}.{text}"


def _unbind(namespace: Namespace, purpose: str, upstream: str, bound: str) -> tuple[str, str] | None:
    mac, _, text = bound.partition(".")
    if not (mac.isascii() and hmac.compare_digest(mac, _mac(namespace, purpose, upstream, text))):
        return None
    note, _, handle = text.partition(".")
    return note, handle


def bind_session(namespace: Namespace, upstream: str, session: str, client: str | None) -> str:
    """The id also carries the client's name, which a legacy client gives only once."""
    name = urlsafe_b64encode((client or "").encode(errors="replace")).rstrip(b"=").decode()
    return _bind(namespace, "session", upstream, name, session)


def unbind_session(namespace: Namespace, upstream: str, session_id: str) -> tuple[str, str | None]:
    """Return the upstream's own id and the client's name. Raises Refusal."""
    if not (found := _unbind(namespace, "session", upstream, session_id)):
        raise Refusal(UNKNOWN_SESSION, "there is no such session; initialize again", 404)
    return found[1], urlsafe_b64decode(found[0] + "==").decode() or None


def bind_state(namespace: Namespace, upstream: str, raw_state: bytes, call_id: str) -> bytes:
    """Both states are JSON text. The standard library reads them because it keeps lone surrogates."""
    return json.dumps(_bind(namespace, "state", upstream, call_id, json.loads(raw_state))).encode()


def unbind_state(namespace: Namespace, upstream: str, raw_state: bytes) -> tuple[bytes, str]:
    """Return the upstream's own state, and the call that gave it out. Raises Refusal."""
    state = json.loads(raw_state)
    if not isinstance(state, str) or not (found := _unbind(namespace, "state", upstream, state)):
        raise Refusal(INVALID_PARAMS, "Invalid requestState: it was altered, or was not issued to this caller")
    return json.dumps(found[1]).encode(), found[0]
