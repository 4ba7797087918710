"""The Python SDK's server, which writes down each call as it has understood it: witness.py FILE [PORT]"""

import json
import sys
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult


class Witness(MCPServer):
    async def call_tool(self, name, arguments, *_, **__):
        with Path(sys.argv[1]).open("a") as file:
            file.write(json.dumps([name, arguments]) + "\n")
        return CallToolResult(content=[])


if sys.argv[2:]:
    app = Witness("witness").streamable_http_app()
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
else:
    Witness("witness").run()
