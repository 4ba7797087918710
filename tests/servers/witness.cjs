// The TypeScript SDK's server, which writes down each call as it has understood it: node witness.cjs FILE [PORT]
const sdk = (name) => require(`@modelcontextprotocol/sdk/${name}.js`);
const [file, port] = process.argv.slice(2);

async function serve(transport) {
  const server = new (sdk("server/index").Server)({ name: "witness", version: "1" }, { capabilities: { tools: {} } });
  server.setRequestHandler(sdk("types").ListToolsRequestSchema, () => ({ tools: [] }));
  server.setRequestHandler(sdk("types").CallToolRequestSchema, ({ params }) => {
    require("node:fs").appendFileSync(file, JSON.stringify([params.name, params.arguments ?? {}]) + "\n");
    return { content: [] };
  });
  await server.connect(transport);
  return transport;
}

if (port) {
  const { StreamableHTTPServerTransport } = sdk("server/streamableHttp");
  require("node:http")
    .createServer(async (...both) => (await serve(new StreamableHTTPServerTransport({}))).handleRequest(...both))
    .listen(port, "127.0.0.1");
} else {
  serve(new (sdk("server/stdio").StdioServerTransport)());
}
