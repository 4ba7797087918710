"""A span for each recorded call, by OpenTelemetry's conventions for MCP servers.

The caller's trace context goes upstream untouched, so the upstream's span is a sibling of ours.
"""

import logging
import os
from functools import partial
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mcp_audit_proxy import __version__
from mcp_audit_proxy.gateway.client import Caller
from mcp_audit_proxy.gateway.journal import Call, OnEnd
from mcp_audit_proxy.gateway.meter import OTHER, Labels
from mcp_audit_proxy.protocol.frames import VERSION_KEY, Frame
from mcp_audit_proxy.protocol.methods import LEGACY_VERSIONS, MODERN_VERSION

_SUCCESSES = ("ok", "input_required", "task")
# The last export holds up the proxy's exit.
_EXPORT_SECONDS = 3


class Spans:
    def __init__(self, transport: str) -> None:
        """`transport` is `tcp` or `pipe`. The rest is set by the OTEL_* variables."""
        # It would quote a caller's malformed tracestate.
        logging.getLogger("opentelemetry.trace").setLevel(logging.CRITICAL)
        ours = Resource.create({"service.name": "mcp-audit-proxy", "service.version": __version__})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        timed = {"OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT"} & os.environ.keys()
        exporter = OTLPSpanExporter(timeout=None if timed else _EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("mcp-audit-proxy", __version__)
        self._propagator = TraceContextTextMapPropagator()
        self._transport = transport

    def begin(self, call: Call, labels: Labels, caller: Caller, frame: Frame | None) -> OnEnd | None:
        source = frame.meta if frame and "traceparent" in frame.meta else caller.headers
        carrier = {name: value for name in ("traceparent", "tracestate") if type(value := source.get(name)) is str}
        tool = "" if labels.tool == OTHER else labels.tool
        name = f"{labels.method} {tool}".strip()
        span = self._tracer.start_span(name, self._propagator.extract(carrier), SpanKind.SERVER)
        if not span.is_recording():
            return None
        version = (frame and frame.meta.get(VERSION_KEY)) or caller.headers.get("MCP-Protocol-Version")
        attributes: dict[str, Any] = {
            "mcp.method.name": labels.method,
            "mcp.protocol.version": version if version in (*LEGACY_VERSIONS, MODERN_VERSION) else None,
            "gen_ai.operation.name": "execute_tool" if labels.method == "tools/call" else None,
            "gen_ai.tool.name": tool,
            # An id that is text could hold anything.
            "jsonrpc.request.id": str(frame.id)[:32] if frame and type(frame.id) is int else None,
            "network.transport": self._transport,
            "mcp_audit.call_id": call.id,
            "mcp_audit.namespace_id": call.namespace.id,
            "mcp_audit.upstream": labels.upstream,
        }
        span.set_attributes({name: value for name, value in attributes.items() if value})
        return partial(_end, span)

    def close(self) -> None:
        self._provider.shutdown()


def _end(span: Span, outcome: str, code: int | None) -> None:
    span.set_attribute("mcp_audit.outcome", outcome)
    if code:
        span.set_attribute("rpc.response.status_code", str(code)[:32])
    if code or outcome not in _SUCCESSES:
        # Without the error's message, which may quote the arguments.
        span.set_attribute("error.type", str(code or outcome)[:32])
        span.set_status(StatusCode.ERROR)
    span.end()
