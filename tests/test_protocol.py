"""The parsers and the splicer, against the standard library's reading of the same bytes."""

import json
from contextlib import nullcontext
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit_proxy.protocol import frames, headers, splice, sse
from mcp_audit_proxy.protocol.lines import LineSplitter, Overlong

keys = st.text('abé"\\ {}', max_size=3)
texts = st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", '"', "a", "😀", "}"]), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**25), 10**25) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
objects = st.dictionaries(keys, values, max_size=4)
edits = st.recursive(
    st.dictionaries(keys, st.none() | values.map(lambda value: json.dumps(value).encode()), max_size=3),
    lambda inner: st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)
layouts = st.sampled_from([{}, {"indent": 1}, {"separators": (",", ":")}])


def edited(value, changes):
    value = dict(value) if isinstance(value, dict) else {}
    for key, change in changes.items():
        if change is None:
            value.pop(key, None)
        else:
            value[key] = json.loads(change) if isinstance(change, bytes) else edited(value.get(key), change)
    return value


@given(objects, edits, layouts)
def test_an_edit_changes_what_it_names_and_keeps_the_bytes_of_the_rest(value, changes, layout):
    text = json.dumps(value, **layout).encode()
    result = splice.edit(text, changes)
    assert list(json.loads(result).items()) == list(edited(json.loads(text), changes).items())
    for key in value.keys() - changes.keys():
        assert splice.member(result, key) == splice.member(text, key)
        assert json.loads(splice.member(text, key)) == json.loads(text)[key]


@given(st.lists(values, max_size=4), layouts)
def test_an_array_splits_into_its_elements(items, layout):
    text = json.dumps(items, **layout).encode()
    assert [json.loads(element) for element in splice.elements(text)] == json.loads(text)


@given(texts)
def test_only_lone_surrogates_are_mended(text):
    raw = json.dumps(text).encode()
    assert frames.load(raw) == json.loads(raw).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@given(st.binary(max_size=40) | objects.map(lambda value: json.dumps(value | {"jsonrpc": "2.0"}).encode()))
def test_what_is_not_a_frame_is_refused_with_a_valid_error(raw):
    with pytest.raises(frames.Refusal) as caught:
        frames.parse(raw)
    refusal = caught.value
    assert json.loads(frames.error_frame(refusal.raw_id, refusal.code, str(refusal)))["error"]["code"] < 0


@pytest.mark.parametrize("raw_id", [b"0", b"-0", b"1.50", b'"\\u0041"', b'"\\ud83d"', b"18446744073709551617"])
def test_an_id_keeps_its_spelling(raw_id):
    assert frames.parse(b'{"jsonrpc":"2.0","id":%b,"method":"ping"}' % raw_id).raw_id == raw_id


def test_nesting_up_to_the_stated_limit_is_accepted():
    inner = frames.MAX_NESTING - 2
    shape = b'{"jsonrpc":"2.0","id":1,"method":"x","params":{"a":%b}}'
    assert frames.parse(shape % (b"[" * inner + b"]" * inner)).method == "x"
    with pytest.raises(frames.Refusal, match="nested"):
        frames.parse(shape % (b"[" * (inner + 3) + b"]" * (inner + 3)))


def in_pieces(data, cuts):
    return [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_wherever_the_stream_is_split(newline):
    stream = b"\xef\xbb\xbfdata: 1\n\n: hi\nid: 7\ndata:\n\nevent: x\nretry: 5\ndata: a\n: c\ndata:b\n\n:\n"
    stream = stream.replace(b"\n", newline)
    for cuts in [*([cut] for cut in range(len(stream))), range(len(stream))]:
        parser = sse.EventParser(1000)
        events = [event for piece in in_pieces(stream, cuts) for event in parser.feed(piece)]
        assert b"".join(event.raw for event in events) == stream
        meaningful = [(event.name, event.id, event.data) for event in events if event.data or event.id]
        assert meaningful == [(b"message", None, b"1"), (b"message", b"7", b""), (b"x", None, b"a\nb")]


def test_an_event_with_new_data_keeps_its_other_lines():
    assert sse.Event(b"id: 3\r\n: c\r\ndata: a\r\n\r\n").with_data(b"x\ny") == b"id: 3\n: c\ndata: x\ndata: y\n\n"


def test_an_endless_event_is_refused_at_the_limit():
    parser = sse.EventParser(100)
    assert parser.feed(b"data: " + b"x" * 90) == []
    with pytest.raises(sse.EventTooLarge):
        parser.feed(b"x" * 10)


@given(st.lists(st.integers(1, 900), max_size=5), st.lists(st.integers(0, 3000), max_size=6), st.booleans())
def test_lines_past_the_limit_cost_only_themselves(lengths, cuts, crlf):
    lines = [bytes([97 + number]) * length for number, length in enumerate(lengths)]
    data = b"".join(line + (b"\r\n" if crlf else b"\n") for line in lines)
    splitter = LineSplitter(400)
    found = [item for piece in in_pieces(data, [min(cut, len(data)) for cut in cuts]) for item in splitter.feed(piece)]
    whole = [item.ends[:1] if isinstance(item, Overlong) else item for item in found if getattr(item, "complete", True)]
    assert whole == [line if len(line) <= 400 else line[:1] for line in lines]


@given(st.text() | st.just("=?base64?YQ==?="))
def test_any_text_survives_a_header(text):
    encoded = headers.encode_value(text)
    assert encoded.isascii()
    assert headers.decode_value(encoded) == text


@pytest.mark.parametrize(
    ("arguments", "sent", "agree"),
    [({"n": 42.0}, "42", True), ({"n": 42}, "42.0", True), ({"n": "42"}, "42.0", False), ({}, "42", False)],
)
def test_a_mirrored_number_is_compared_as_one_and_a_header_needs_its_argument(arguments, sent, agree):
    frame = frames.own_frame("tools/call", {"arguments": arguments, "_meta": {frames.VERSION_KEY: "v"}}, 1)
    given_headers = {"MCP-Protocol-Version": "v", "Mcp-Method": "tools/call", "Mcp-Param-N": sent}
    with nullcontext() if agree else pytest.raises(frames.Refusal):
        assert headers.check_mirrored(frame, given_headers, {"Mcp-Param-N": ("n",)}) is None
