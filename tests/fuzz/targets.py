"""What must hold of our parsers on any bytes, and the inputs that the fuzzer starts from."""

import json
import re
from contextlib import suppress
from pathlib import Path

from mcp_audit_proxy.errors import ProxyError, Tampered
from mcp_audit_proxy.evidence.check_export import check_export, origins_of
from mcp_audit_proxy.evidence.receipt import check_receipt
from mcp_audit_proxy.ledger.checkpoint import SigningKey, VerifierKey
from mcp_audit_proxy.protocol import frames, http, splice, sse

FOUND = Path(__file__).parent / "found"
_STORE = Path(__file__).parent.parent / "stores/version-3"
_KEY = VerifierKey.parse(json.loads((_STORE / "facts.json").read_text())["key"])
_NOTE = (_STORE / "home/checkpoints/latest").read_bytes()
_EXPORTS = [(_STORE / f"{name}.jsonl").read_bytes() for name in ("whole", "namespace", "span")]
_RECEIPT = (_STORE / "receipt.json").read_bytes()
_LEAVES = [json.loads(json.loads(line)["leaf"]) for one in _EXPORTS for line in one.splitlines()[1:-1]]


def _read(text):
    return json.loads(re.sub(r"[\ud800-\udfff]", "\ufffd", json.dumps(json.loads(text), ensure_ascii=False)))


def frame(data):
    """It is refused with a valid answer, or read as the standard library reads it, before and after an edit."""
    try:
        parsed = frames.parse(data)
    except frames.Refusal as refusal:
        assert "error" in json.loads(frames.error_frame(refusal.raw_id, refusal.code, str(refusal)))
        return
    value = _read(data)
    assert (parsed.value, _read(parsed.raw_id), _read(splice.one_line(data))) == (value, value.get("id"), value)
    if parsed.method is not None:
        edited = splice.edit(data, {"params": {"_meta": {frames.NAMESPACE_KEY: b'"own"'}}})
        params = {**parsed.params, "_meta": {**parsed.meta, frames.NAMESPACE_KEY: "own"}}
        assert _read(edited) == value | {"params": params}


def _by_the_standard(stream):
    found, data, name = [], [], b""
    for line in re.split(rb"\r\n|\n|\r", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        field, _, value = line.partition(b":")
        if not line:
            found.append((name or b"message", b"\n".join(data)))
            data, name = [], b""
        data += [value.removeprefix(b" ")] * (field == b"data")
        name = value.removeprefix(b" ") if field == b"event" else name
    return [event for event in found if event[1]]


def events(data):
    """However it is split, no byte changes, and we see every event that a client would see in what we pass on."""
    step, stream, parser = int.from_bytes(data[:1]) % 16 + 1, data[1:], sse.EventParser(1 << 20)
    found = [event for at in range(0, len(stream), step) for event in parser.feed(stream[at : at + step])]
    assert stream.startswith(passed := b"".join(event.raw for event in found))
    ours = [(event.name, event.data) for event in found if event.data]
    assert ours == _by_the_standard(passed) == _by_the_standard(stream)
    for event in found:
        assert [one for _, one in _by_the_standard(event.with_data(b"other"))] == [b"other"]


def http_messages(stream, step, *, requests=True, forgetful=False):
    """The whole messages in `stream`, if it arrives `step` bytes at a time. `forgetful` has each head read anew."""
    reader, found, head, at = http.Reader(requests=requests), [], None, 0
    with suppress(http.Malformed):
        while head or reader.reusable:
            if forgetful:
                reader._last = None
            if not head and (head := reader.head()):
                body = reader.small_body(1 << 20)
            while head and not reader.ended and (piece := reader.piece(closed=at >= len(stream))):
                body += piece
            if head and reader.ended:
                found.append((head.method or head.status, head.target, list(head.headers.items()), body))
                head = None
            elif at < len(stream):
                reader.buffer, at = reader.buffer + stream[at : at + step], at + step
            elif not head:
                break
    return found


def messages(data):
    """Neither how it is split nor the memory of the last head changes what is read."""
    step, requests, stream = int.from_bytes(data[:1]) // 2 + 1, int.from_bytes(data[:1]) % 2 == 1, data[1:]
    plainly = http_messages(stream, 1, requests=requests, forgetful=True)
    assert http_messages(stream, 1, requests=requests) == plainly
    split = http_messages(stream, step, requests=requests)
    assert split == plainly[: len(split)]
    assert len(split) == len(plainly) or b"chunked" in stream.lower()


def checkpoint(data):
    """Only what was signed is believed."""
    with suppress(Tampered):
        assert _KEY.open(data)[:2] == _KEY.open(_NOTE)[:2]
    for kind in (VerifierKey, SigningKey):
        with suppress(ValueError):
            kind.parse(data.decode())


def export(data):
    """It fails with an error of ours, or all its records are the log's."""
    lines, seen = data.splitlines(keepends=True), []
    with suppress(ProxyError):
        origins_of(lines[:2])
        check_export(lines, _KEY, {}, lambda leaf, *_: seen.append(leaf))
        assert all(leaf in _LEAVES for leaf in seen)


def receipt(data):
    with suppress(ProxyError):
        assert check_receipt(data, _KEY)


SEEDS = {
    frame: [
        b'{"jsonrpc":"2.0","id":"a\\u00e9","method":"tools/call","params":{"name":"n","arguments":{"k":[1.5e3,null]}}}',
        b'{"method":"m", "params":{"_meta":{"\\ud83d":"\\\\\\ude00", "progressToken":-0}},\r\n"jsonrpc":"2.0","id":0}',
        b'{"jsonrpc":"2.0","result":{"content":[{"text":"\\ud83d\\ude00"}]},"error":null,"id":12345678901234567890}',
    ],
    events: [b"\3\xef\xbb\xbfid: 1\r\nevent: a\r\ndata: b\r\ndata:c\r\n\r\n: note\n\nretry: 1\rdata\rdata: d\r\r"],
    messages: [
        b"\x7f" + b"POST /a?b HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\nA: b\r\n\r\n{}" * 3,
        b"\5" + b"POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n1;a\r\nx\r\n0\r\nA: b\r\n\r\n" * 2,
        b"\x20HTTP/1.1 100 C\r\n\r\nHTTP/1.1 204 N\nContent-Length: 1\n\nHTTP/1.0 200 OK\r\n\r\nrest",
    ],
    checkpoint: [_NOTE, str(_KEY).encode(), SigningKey("origin", bytes(32)).secret_text().encode(), b"SEED+a+AAAA"],
    export: _EXPORTS,
    receipt: [_RECEIPT],
}
