"""The first page."""

import time

from mcp_audit_proxy.console import charts
from mcp_audit_proxy.console.viewer import Problem
from mcp_audit_proxy.console.visit import Visit
from mcp_audit_proxy.evidence import overview as evidence
from mcp_audit_proxy.evidence import scan
from mcp_audit_proxy.evidence.costs import usage_since
from mcp_audit_proxy.evidence.status import status
from mcp_audit_proxy.gateway.client import Answer

_PERCENTILES = (50, 95)


async def overview(visit: Visit) -> Answer:
    log, only = visit.log, await visit.namespace()
    genesis, _ = await scan.record_at(log, 0)
    period = visit.text("period") or ("1h" if time.time() - genesis.get("time", 0) / 1e6 < 3600 else "24h")
    if period not in evidence.PERIODS:
        raise Problem(400, f"The period is one of {', '.join(evidence.PERIODS)}.")
    found = await evidence.overview(log, only, evidence.PERIODS[period])
    delegates = visit.viewer.identity.terms.delegate and not visit.viewer.is_admin and not visit.text("namespace")
    speeds = {percent: [part.percentile_ms(percent) for part in found.parts] for percent in _PERCENTILES}
    return visit.page(
        "overview",
        found=found,
        users=await visit.namespace_names() if delegates else (),
        period=period,
        periods=evidence.PERIODS,
        speeds=speeds,
        call_scale=charts.Scale.over([part.calls for part in found.parts], 2),
        speed_scale=charts.Scale.over(speeds[95], 1),
        ticks=charts.ticks(found.parts),
        usage=await usage_since(log, only, found.whole.since_us),
        status=await status(log, visit.parts.anchor_names) if visit.viewer.is_admin else None,
    )
