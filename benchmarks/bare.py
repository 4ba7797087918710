"""The ceiling for this stack: a relay on aiohttp that checks nothing and records nothing.

`bare.py PORT URL` or `bare.py PORT COMMAND ARG...`
"""

import asyncio
import itertools
import sys

import aiohttp
import orjson
import uvloop
from aiohttp import web


def listen(make_handler, port: int) -> None:
    async def main() -> None:
        server = web.Server(await make_handler(), access_log=None)
        await asyncio.get_running_loop().create_server(server, "127.0.0.1", port)
        await asyncio.Event().wait()

    uvloop.run(main())


async def to_http(url: str):
    client = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def handle(request: web.BaseRequest) -> web.Response:
        async with client.post(url, data=await request.content.read(), headers=request.headers) as response:
            return web.Response(body=await response.read(), status=response.status, content_type="application/json")

    return handle


async def to_stdio(command: list[str]):
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, limit=1 << 26)
    waiting, numbers = {}, itertools.count()

    async def read() -> None:
        async for line in child.stdout:
            response = orjson.loads(line)
            waiting.pop(response["id"]).set_result(response)

    async def handle(request: web.BaseRequest) -> web.Response:
        frame = orjson.loads(await request.content.read())
        if "id" not in frame:
            return web.Response(status=202)
        waiting[number := next(numbers)] = future = asyncio.get_running_loop().create_future()
        child.stdin.write(orjson.dumps(frame | {"id": number}) + b"\n")
        return web.Response(body=orjson.dumps(await future | {"id": frame["id"]}), content_type="application/json")

    handle.reader = asyncio.create_task(read())
    return handle


if __name__ == "__main__":
    target = sys.argv[2:]
    listen(lambda: to_http(target[0]) if target[0].startswith("http") else to_stdio(target), int(sys.argv[1]))
