"""OpenAI Agents' MCP client, with no model behind it: openai_agents.py CONNECTION CALLS"""

import asyncio
import json
import sys

from agents import set_tracing_disabled
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp

connection, calls = map(json.loads, sys.argv[1:])


async def main():
    kind = MCPServerStdio if connection.pop("transport") == "stdio" else MCPServerStreamableHttp
    async with kind(connection, client_session_timeout_seconds=30) as server:
        names = [tool.name for tool in await server.list_tools()]
        return names, [(await server.call_tool(*call)).content[0].text for call in calls]


set_tracing_disabled(True)
print(json.dumps(asyncio.run(main())))
