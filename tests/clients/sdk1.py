"""The Python SDK 1.x, or LangChain's adapters on top of it: sdk1.py sdk|langchain CONNECTION CALLS"""

import asyncio
import json
import sys

from langchain_mcp_adapters.client import MultiServerMCPClient
from mcp import ClientSession, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamablehttp_client

connection, calls = map(json.loads, sys.argv[2:])


async def sdk():
    transport = connection.pop("transport")
    if transport == "stdio":
        streams = stdio_client(StdioServerParameters(**connection))
    else:
        streams = (sse_client if transport == "sse" else streamablehttp_client)(**connection)
    async with streams as (read, write, *_), ClientSession(read, write) as session:
        await session.initialize()
        names = [tool.name for tool in (await session.list_tools()).tools]
        return names, [(await session.call_tool(*call)).content[0].text for call in calls]


async def langchain():
    tools = {tool.name: tool for tool in await MultiServerMCPClient({"proxy": connection}).get_tools()}
    return list(tools), [str(await tools[name].ainvoke(arguments)) for name, arguments in calls]


print(json.dumps(asyncio.run({"sdk": sdk, "langchain": langchain}[sys.argv[1]]())))
