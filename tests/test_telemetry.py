"""Metrics as Prometheus reads them, and spans as a collector receives them."""

import asyncio
import re
import subprocess

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.anchors import Witness
from tests.support.home import eventually
from tests.support.loopback import Server
from tests.support.postgres import free_port
from tests.support.tools import ROOT, program

MARKER = "marker-7f3a"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
ALERTS = ROOT / "charts/mcp-audit-proxy/files/alerts.yaml"


class Collector(Server):
    def __init__(self):
        self.bodies, self.spans = [], []

    def routes(self):
        return [web.post("/v1/traces", self.receive)]

    async def receive(self, request):
        self.bodies.append(body := await request.read())
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")


@pytest.fixture
async def collector():
    server = await Collector().start()
    yield server
    await server.close()


async def scrape(proxy, token=None, headers=None):
    return await proxy.bare_client(token, "/metrics").send(None, headers, "GET")


async def samples(proxy):
    families = text_string_to_metric_families((await scrape(proxy)).body.decode())
    return {
        (one.name.removeprefix("mcp_audit_"), *(value for _, value in sorted(one.labels.items()))): one.value
        for family in families
        for one in family.samples
    }


async def marked_calls(proxy):
    """With the marker wherever a caller can put text."""
    token = await proxy.home.token(MARKER, "--name", MARKER)
    client = await proxy.client(token=token, path=f"/mcp?session={MARKER}", modern=True)
    await client.tools()
    answer = await client.call("echo", meta={"traceparent": f"00-{TRACE}-{PARENT}-01"}, text=MARKER)
    await client.call(MARKER, id=MARKER, meta={"traceparent": MARKER, "tracestate": MARKER}, text=MARKER)
    await client.request(MARKER)
    await client.call("delete_memory", memory_id=MARKER)
    await client.send(b'["%b"]' % MARKER.encode())
    await proxy.bare_client(MARKER).send({})
    return token, answer.call_id


@pytest.mark.databases("sqlite", "postgres")
async def test_metrics_count_what_happened_and_name_nothing_that_a_caller_chose(home):
    proxy = await home.serve_stdio()
    token, _ = await marked_calls(proxy)
    found = await samples(proxy)
    assert {key[1:]: value for key, value in found.items() if key[0] == "calls_total"} == {
        ("tools/call", "ok", "echo", "main"): 1,
        ("tools/call", "ok", "_OTHER", "main"): 1,
        ("_OTHER", "ok", "", "main"): 1,
        ("tools/call", "tool_error", "delete_memory", "memory"): 1,
        ("_OTHER", "denied", "", "main"): 1,
    }
    assert found["call_duration_seconds_count", "main"] == 3 and found["commit_duration_seconds_count",] >= 9
    assert [found[key] for key in [("children", "main"), ("upstream_up", "main"), ("recording",)]] == [1, 1, 1]
    assert (found["turned_away_total", "bad_token"], found["calls_in_flight",]) == (1, 0)
    assert (("free_disk_bytes",) in found) == (not home.database_url)
    said = (await scrape(proxy)).body.decode() + proxy.log.read_text()
    assert MARKER not in said and token not in said


async def test_a_server_that_lists_tools_without_end_adds_a_bounded_number_of_series(home, upstream):
    @upstream.on("tools/list")
    async def _(seen):
        return seen.reply({"tools": [{"name": f"t{n}", "inputSchema": {}} for n in range(600)]})

    client = await (proxy := await home.serve(upstream.url)).client()
    await client.tools()
    await asyncio.gather(*(client.call(f"t{n}") for n in range(600)))
    counts = [value for key, value in (await samples(proxy)).items() if key[0] == "calls_total"]
    assert (len(counts), sum(counts)) == (501, 600)


async def test_metrics_need_a_token_through_a_reverse_proxy_or_under_another_name(home):
    proxy = await home.serve()
    scraper, caller = await home.token("prometheus", "--scope", "metrics"), await home.token()
    for headers in ({"X-Forwarded-For": "192.0.2.1"}, {"Host": "audit.example.com"}):
        assert [(await scrape(proxy, token, headers)).status for token in (None, caller, scraper)] == [401, 403, 200]
    assert (await proxy.bare_client(scraper, "/ui").send(method="GET")).status == 403
    assert (await proxy.bare_client(scraper, modern=True).request("tools/list")).status == 403


async def test_the_alerts_are_valid_and_read_metrics_that_exist_and_are_documented(home, upstream):
    anchors = f'[[anchors.witnesses]]\nurl = "http://127.0.0.1:{free_port()}"\nkey = "{Witness().key}"\n'
    proxy = await home.serve_toml(anchors, upstream.url)
    client = await proxy.client()
    await proxy.bare_client("wrong").send({})
    await upstream.close()
    await client.call("echo")

    async def troubled():
        found = await samples(proxy)
        return [value for key, value in found.items() if key[0] == "anchor_failing"] == [1] and found

    found = await eventually(troubled)
    assert found["upstream_up", "main"] == 0
    assert set(re.findall(r"mcp_audit_(\w+)", ALERTS.read_text())) <= {key[0] for key in found}
    text, docs = (await scrape(proxy)).body, (ROOT / "docs/telemetry.md").read_text()
    assert [name for name in re.findall(r"# TYPE mcp_audit_(\w+)", text.decode()) if f"`{name}`" not in docs] == []
    subprocess.run([program("promtool", "install Prometheus"), "check", "rules", "--lint-fatal", ALERTS], check=True)
    subprocess.run([program("promtool", "install Prometheus"), "check", "metrics"], input=text, check=True)
    await upstream.start()
    await client.call("echo")
    assert (await samples(proxy))["upstream_up", "main"] == 1


async def test_spans_continue_the_callers_trace_and_hold_nothing_that_a_caller_chose(home, collector):
    proxy = await home.serve_stdio(env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
    token, call_id = await marked_calls(proxy)
    client = await proxy.client()
    await client.send(client.call_frame("raw"), {"traceparent": f"00-{TRACE[::-1]}-{PARENT}-01"})
    await client.call("echo", meta={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    await proxy.stop()

    first, *_, last = spans = collector.spans
    attributes = [{one.key: one.value.string_value for one in span.attributes} for span in spans]
    assert [(span.name, said.get("error.type")) for span, said in zip(spans, attributes, strict=True)] == [
        *(("tools/call echo", None), ("tools/call", None), ("_OTHER", None)),
        *(("tools/call delete_memory", "tool_error"), ("_OTHER", "-32600"), ("tools/call", None)),
    ]
    assert (first.trace_id.hex(), first.parent_span_id.hex(), first.kind) == (TRACE, PARENT, first.SPAN_KIND_SERVER)
    assert last.trace_id.hex() == TRACE[::-1]
    due = {"mcp.method.name": "tools/call", "gen_ai.tool.name": "echo", "mcp_audit.call_id": call_id}
    assert attributes[0].items() >= (due | {"mcp.protocol.version": "2026-07-28"}).items()
    said = b"".join(collector.bodies) + proxy.log.read_bytes()
    assert MARKER.encode() not in said and token.encode() not in said


async def test_wrap_sends_spans_too_and_a_dead_collector_fails_no_call(home, collector):
    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"get_memory_stats"}}\n'
    for url in (f"http://127.0.0.1:{free_port()}", collector.url):
        ran = await home.run("wrap", "--memory", stdin=call, env={"OTEL_EXPORTER_OTLP_ENDPOINT": url})
        assert not ran.objects()[0]["result"]["isError"]
    assert [span.name for span in collector.spans] == ["tools/call get_memory_stats"]
