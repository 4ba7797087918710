"""One HTTP connection to a proxy, written by hand and read by h11."""

import asyncio
import json

import h11


class Raw:
    async def open(self, proxy, client):
        self.reader, self.writer = await asyncio.open_connection(*proxy.base[7:].split(":"))
        self.headers = f"Host: localhost\r\nAuthorization: Bearer {client.token}\r\nContent-Type: application/json\r\n"
        if session := client.headers.get("Mcp-Session-Id"):
            self.headers += f"Mcp-Session-Id: {session}\r\n"
        self.unread = b""
        return self

    def post(self, body, more="", start="POST /mcp HTTP/1.1"):
        length = "" if "Transfer-Encoding" in more else f"Content-Length: {len(body)}\r\n"
        return f"{start}\r\n{self.headers}{length}{more}\r\n".encode() + body

    async def answer(self, method="POST"):
        parser, body = h11.Connection(h11.CLIENT), b""
        parser.send(h11.Request(method=method, target="/", headers=[("Host", "h")]))
        parser.send(h11.EndOfMessage())
        if self.unread:
            parser.receive_data(self.unread)
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await self.reader.read(1 << 16))
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                status = event.status_code
        self.unread = parser.trailing_data[0]
        return status, body

    async def text(self):
        status, body = await self.answer()
        assert status == 200, body
        return json.loads(body)["result"]["content"][0]["text"]
