// The TypeScript SDK 1.x: node typescript.cjs CONNECTION CALLS
const sdk = (name) => require(`@modelcontextprotocol/sdk/client/${name}.js`);
const [{ transport, ...connection }, calls] = process.argv.slice(2).map((text) => JSON.parse(text));

function open() {
  if (transport === "stdio") return new (sdk("stdio").StdioClientTransport)(connection);
  const Transport = transport === "sse" ? sdk("sse").SSEClientTransport : sdk("streamableHttp").StreamableHTTPClientTransport;
  return new Transport(new URL(connection.url), { requestInit: { headers: connection.headers } });
}

(async () => {
  const client = new (sdk("index").Client)({ name: "typescript", version: "1" });
  await client.connect(open());
  const names = (await client.listTools()).tools.map((tool) => tool.name);
  const texts = [];
  for (const [name, args] of calls) texts.push((await client.callTool({ name, arguments: args })).content[0].text);
  console.log(JSON.stringify([names, texts]));
  await client.close();
})();
