"""Metrics and spans. Neither holds a payload, a token, or a name that a caller chose."""

import os
from typing import TYPE_CHECKING

import structlog

if TYPE_CHECKING:
    from mcp_audit_proxy.telemetry.spans import Spans

logger = structlog.get_logger()


def spans_if_wanted(transport: str) -> "Spans | None":
    """They are, if OpenTelemetry's own variables name a collector. Those may be meant for a wrapped server."""

    def setting(name: str) -> str:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    if not setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    if setting("PROTOCOL") not in ("", "http/protobuf"):
        logger.warning("no spans are sent", hint="set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf")
        return None
    try:
        from mcp_audit_proxy.telemetry.spans import Spans

        return Spans(transport)
    except ImportError:
        logger.warning("no spans are sent", hint="install the extra `otel`")
    except ValueError as error:
        logger.warning("no spans are sent", reason=str(error))
    return None
