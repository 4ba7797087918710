"""The server behind `demo`: an ordinary one, written with the official SDK, that knows nothing of the proxy."""

import os

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("orders", log_level="CRITICAL")
_totals = {"A-1001": 40, "A-1002": 25}


@server.tool()
def look_up_order(order: str) -> str:
    """Find an order's total."""
    if order not in _totals:
        raise ToolError(f"there is no order {order}")
    return f"order {order} of {os.environ.get('MCP_AUDIT_NAMESPACE')}: {_totals[order]} EUR"


@server.tool()
def refund_order(order: str) -> str:
    """Refund an order in full."""
    return f"refunded {_totals.pop(order, 0)} EUR"
