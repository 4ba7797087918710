"""The Python SDK 2.x: sdk2.py CONNECTION CALLS"""

import asyncio
import json
import sys

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

connection, calls = map(json.loads, sys.argv[1:])


async def main():
    match connection.pop("transport"):
        case "stdio":
            server = StdioServerParameters(**connection)
        case "sse":
            server = sse_client(**connection)
        case _:
            http = httpx2.AsyncClient(headers=connection["headers"], timeout=60)
            server = streamable_http_client(connection["url"], http_client=http)
    async with Client(server) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        return names, [(await client.call_tool(*call)).content[0].text for call in calls]


print(json.dumps(asyncio.run(main())))
