// The official TypeScript client: client.js CALLS URL, or client.js CALLS COMMAND... It prints the results.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [calls, command, ...args] = process.argv.slice(2);
const overHttp = command.startsWith("http://127.0.0.1:");
const client = new Client({ name: "test", version: "1" }, overHttp ? { versionNegotiation: { mode: "auto" } } : {});
await client.connect(
  overHttp
    ? new StreamableHTTPClientTransport(new URL(command))
    : new StdioClientTransport({ command, args, env: process.env }),
);
const results = [(await client.listTools()).tools];
for (const [name, given] of JSON.parse(calls)) results.push(await client.callTool({ name, arguments: given }));
console.log(JSON.stringify(results));
await client.close();
