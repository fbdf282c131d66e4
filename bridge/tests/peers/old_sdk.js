// A server that runs on any TypeScript SDK 1.x.
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const server = new Server({ name: "old", version: "1" }, { capabilities: { tools: {}, resources: {} } });
let calls = 0;

server.setRequestHandler(types.ListToolsRequestSchema, () => ({ tools: [{ name: "work", inputSchema: { type: "object" } }] }));
server.setRequestHandler(types.ReadResourceRequestSchema, () => {
  throw new types.McpError(-32602, "Resource not found");
});
server.setRequestHandler(types.CallToolRequestSchema, async ({ params }) => {
  calls += 1;
  const progressToken = params._meta?.progressToken;
  if (progressToken) await server.notification({ method: "notifications/progress", params: { progressToken, progress: 0 } });
  await new Promise((resolve) => setTimeout(resolve, (params.arguments.seconds ?? 0) * 1000));
  return { content: [{ type: "text", text: JSON.stringify({ calls, pid: process.pid }) }] };
});
await server.connect(new StdioServerTransport());
