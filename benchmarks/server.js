// The benchmarks' server, which costs almost nothing: node server.js (legacy | modern) [PORT]
const modern = process.argv[2] === "modern";
const port = process.argv[3];
const P = "io.modelcontextprotocol/";
const info = { name: "bench", version: "1" };
const rows = (count) => Array.from({ length: count }, (_, id) => ({ id, name: `row ${id}`, score: id * 1.5, tags: ["a", "b"] }));
const table = JSON.stringify({ rows: rows(2000) });
const schema = { type: "object", properties: { text: { type: "string" }, size: { type: "integer" } } };
const tool = (name) => ({ name, description: `The tool ${name}`, inputSchema: schema });
const tools = ["echo", "table", "image", "ask", "progress", "change"].map(tool);
for (let n = tools.length; n < Number(process.env.TOOLS ?? 0); n++) tools.push(tool(`tool_${n}`));
const capabilities = { tools: { listChanged: Boolean(process.env.FEATURES) } };
if (process.env.FEATURES && !modern) {
  capabilities.tasks = { cancel: {}, requests: { tools: { call: {} } } };
  tools.push({ ...tool("job"), execution: { taskSupport: "required" } });
}
const cached = modern ? { ttlMs: 0, cacheScope: "private" } : {};
const toolList = JSON.stringify({ tools, ...cached }).slice(1, -1);
const task = (taskId) => ({ taskId, status: "working", createdAt: "2026-01-01T00:00:00Z", lastUpdatedAt: "2026-01-01T00:00:00Z", ttl: 600000, pollInterval: 1000 });
const asked = new Map();
let serial = 0;

function answer({ id, method, params }, send) {
  const members = (text) => send(`{"jsonrpc":"2.0","id":${JSON.stringify(id)},"result":{${[modern && '"resultType":"complete"', text].filter(Boolean)}}}`, true);
  const result = (value) => members(JSON.stringify(value).slice(1, -1));
  const error = (code, message, data) => send(JSON.stringify({ jsonrpc: "2.0", id, error: { code, message, data } }), true);
  const tell = (message) => send(JSON.stringify({ jsonrpc: "2.0", ...message }), false);
  if (method === undefined) return asked.get(id)?.(), asked.delete(id);
  if (id === undefined) return;
  if (modern && !params?._meta?.[P + "protocolVersion"]) return error(-32022, "Modern only", { supported: ["2026-07-28"], requested: "" });
  if (method === "tools/call") {
    const { text, size } = params.arguments;
    const content = [{ type: "text", text }];
    if (params.name === "table") return members(`"content":${JSON.stringify(content)},"structuredContent":${table}`);
    if (params.name === "job") return result({ task: task(`task-${serial++}`) });
    if (params.name === "image") content.push({ type: "image", mimeType: "image/png", data: "A".repeat(size) });
    if (params.name === "change") tell({ method: "notifications/tools/list_changed" });
    for (let n = 0; params.name === "progress" && n < size; n++)
      tell({ method: "notifications/progress", params: { progressToken: params._meta.progressToken, progress: n } });
    if (params.name !== "ask") return result({ content });
    asked.set(++serial, () => result({ content }));
    return tell({ id: serial, method: "elicitation/create", params: { message: text, requestedSchema: { type: "object", properties: {} } } });
  }
  if (method === "tools/list") return members(toolList);
  if (method === "tasks/get") return result(task(params.taskId));
  if (method === "tasks/result") return;
  if (method === "ping" && !modern) return result({});
  if (method === "initialize" && !modern) return result({ protocolVersion: "2025-11-25", capabilities, serverInfo: info });
  if (method === "server/discover" && modern)
    return result({ supportedVersions: ["2026-07-28"], capabilities, ...cached, _meta: { [P + "serverInfo"]: info } });
  error(-32601, "Method not found");
}

if (port) {
  const server = require("node:http").createServer((request, response) => {
    if (request.method !== "POST") return response.writeHead(request.url === "/mcp" ? 405 : 404).end();
    const parts = [];
    request.on("data", (part) => parts.push(part)).on("end", () => {
      const message = JSON.parse(Buffer.concat(parts));
      const session = message.method === "initialize" && !modern ? { "mcp-session-id": `s${serial++}` } : {};
      answer(message, (text, isLast) => {
        if (isLast && !response.headersSent) {
          const status = text.length < 300 && text.includes('"code":-32022') ? 400 : 200;
          return response.writeHead(status, { "content-type": "application/json", "content-length": Buffer.byteLength(text), ...session }).end(text);
        }
        if (!response.headersSent) response.writeHead(200, { "content-type": "text/event-stream" });
        response[isLast ? "end" : "write"](`data: ${text}\n\n`);
      });
      if (message.id === undefined || message.method === undefined) response.writeHead(202).end();
    });
  });
  server.keepAliveTimeout = 600000;
  server.listen(Number(port), "127.0.0.1", 4096);
} else {
  let held = "";
  process.stdin.setEncoding("utf8").on("data", (chunk) => {
    if (!chunk.includes("\n")) return void (held += chunk);
    const lines = (held + chunk).split("\n");
    held = lines.pop();
    const output = [];
    for (const line of lines) if (line) answer(JSON.parse(line), (text) => output.push(text));
    if (output.length) process.stdout.write(output.join("\n") + "\n");
  });
}
