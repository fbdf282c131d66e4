// The benchmarks' server, which costs almost nothing: node server.js (legacy | modern) [PORT]
// TOOLS lengthens its list. FEATURES adds list changes and tasks. LEDGER names a file that gets a line for each run of a tool.
const fs = require("node:fs");
const ledger = process.env.LEDGER && fs.openSync(process.env.LEDGER, "a");
const modern = process.argv[2] === "modern";
const port = process.argv[3];
const P = "io.modelcontextprotocol/";
const info = { name: "bench", version: "1" };
const rows = (count) => Array.from({ length: count }, (_, id) => ({ id, name: `row ${id}`, score: id * 1.5, tags: ["a", "b"] }));
const table = JSON.stringify({ rows: rows(2000) });
const schema = { type: "object", properties: { text: { type: "string" }, size: { type: "integer" } } };
const row = { type: "object", properties: { id: { type: "integer" }, name: { type: "string" }, tags: { type: "array", items: { type: "string" } } } };
const rowsSchema = { type: "object", properties: { rows: { type: "array", items: { $ref: "#/$defs/row" } } }, $defs: { row } };
const tool = (name) => ({ name, description: `The tool ${name}`, inputSchema: schema });
const tools = ["echo", "table", "image", "ask", "progress", "change", "wait", "mirror"].map(tool);
if (process.env.FEATURES) tools.push({ ...tool("rows"), outputSchema: rowsSchema });
for (let n = tools.length; n < Number(process.env.TOOLS ?? 0); n++) tools.push(tool(`tool_${n}`));
const capabilities = { tools: { listChanged: Boolean(process.env.FEATURES) && !modern } };
if (process.env.FEATURES && modern) {
  capabilities.extensions = { [P + "tasks"]: {} };
  tools.push(tool("job"));
}
if (process.env.FEATURES && !modern) {
  capabilities.tasks = { cancel: {}, requests: { tools: { call: {} } } };
  tools.push({ ...tool("job"), execution: { taskSupport: "required" } });
}
const cached = modern ? { ttlMs: 0, cacheScope: "private" } : {};
const toolList = JSON.stringify({ tools, ...cached }).slice(1, -1);
const asked = new Map(), jobs = new Map(), sessions = new Set(), streams = new Map(), tables = new Map();
let serial = 0;
const fresh = () => `${process.pid}-${serial++}`;

// A job takes `size` milliseconds.
function startJob(content, size) {
  const now = new Date().toISOString(), interval = Math.min(size, 1000);
  const times = modern ? { ttlMs: 600000, pollIntervalMs: interval } : { ttl: 600000, pollInterval: interval };
  const view = { taskId: fresh(), status: "working", createdAt: now, lastUpdatedAt: now, ...times };
  const done = new Promise((resolve) => setTimeout(() => {
    Object.assign(view, { status: "completed" }, modern && { result: { content } });
    resolve({ content });
  }, size).unref());
  jobs.set(view.taskId, { view, done });
  return view;
}

function answer({ id, method, params, result: reply }, send) {
  const members = (text) => send(`{"jsonrpc":"2.0","id":${JSON.stringify(id)},"result":{${[modern && '"resultType":"complete"', text].filter(Boolean)}}}`, true);
  const result = (value) => members(JSON.stringify(value).slice(1, -1));
  const unfinished = (resultType, value) => send(JSON.stringify({ jsonrpc: "2.0", id, result: { resultType, ...value } }), true);
  const error = (code, message, data) => send(JSON.stringify({ jsonrpc: "2.0", id, error: { code, message, data } }), true);
  const tell = (message) => send(JSON.stringify({ jsonrpc: "2.0", ...message }), false);
  if (method === undefined) return asked.get(id)?.(reply), asked.delete(id);
  if (id === undefined) return;
  if (modern && !params?._meta?.[P + "protocolVersion"]) return error(-32022, "Modern only", { supported: ["2026-07-28"], requested: "" });
  if (method === "tools/call") {
    const { text, size } = params.arguments;
    const content = [{ type: "text", text }];
    if (ledger) fs.writeSync(ledger, `${text}${params.inputResponses ? " answered" : ""}\n`);
    if (params.name === "table") return members(`"content":${JSON.stringify(content)},"structuredContent":${table}`);
    if (params.name === "rows") {
      if (!tables.has(size)) tables.set(size, JSON.stringify({ rows: rows(size) }));
      return members(`"content":${JSON.stringify(content)},"structuredContent":${tables.get(size)}`);
    }
    if (params.name === "mirror") return result({ content, structuredContent: params.arguments.value });
    if (params.name === "wait") return setTimeout(result, size, { content });
    if (params.name === "job") return modern ? unfinished("task", startJob(content, size)) : result({ task: startJob(content, size) });
    if (params.name === "image") content.push({ type: "image", mimeType: "image/png", data: "A".repeat(size) });
    if (params.name === "change") tell({ method: "notifications/tools/list_changed" });
    for (let n = 0; params.name === "progress" && n < size; n++)
      tell({ method: "notifications/progress", params: { progressToken: params._meta.progressToken, progress: n } });
    if (params.name !== "ask") return result({ content });
    // The result is the answer, so that one which came from a bystander shows.
    const repeat = (given) => result(given?.content ? { content: [{ type: "text", text: given.content.answer }] } : { content, isError: true });
    const question = { method: "elicitation/create", params: { message: text, requestedSchema: { type: "object", properties: { answer: { type: "string" } } } } };
    if (modern) return params.inputResponses ? repeat(params.inputResponses.q) : unfinished("input_required", { inputRequests: { q: question } });
    asked.set(++serial, repeat);
    return tell({ id: serial, ...question });
  }
  if (method === "tools/list") return members(toolList);
  if (method.startsWith("tasks/")) {
    const job = jobs.get(params.taskId);
    if (!job) return error(-32602, "No such task");
    return method === "tasks/result" ? job.done.then(result) : result(job.view);
  }
  if (method === "ping" && !modern) return result({});
  if (method === "initialize" && !modern) return result({ protocolVersion: "2025-11-25", capabilities, serverInfo: info });
  if (method === "server/discover" && modern)
    return result({ supportedVersions: ["2026-07-28"], capabilities, ...cached, _meta: { [P + "serverInfo"]: info } });
  error(-32601, "Method not found");
}

if (port) {
  const server = require("node:http").createServer((request, response) => {
    if (request.method === "GET" && request.url === "/sse") {
      const inbox = `/messages/${fresh()}`;
      streams.set(inbox, response);
      return response.writeHead(200, { "content-type": "text/event-stream" }).write(`event: endpoint\ndata: ${inbox}\n\n`);
    }
    const claimed = request.headers["mcp-session-id"];
    if (request.url === "/sse" || (claimed && !sessions.has(claimed))) return response.writeHead(404).end();
    if (request.method !== "POST") return response.writeHead(request.url === "/mcp" ? 405 : 404).end();
    const parts = [];
    request.on("data", (part) => parts.push(part)).on("end", () => {
      const message = JSON.parse(Buffer.concat(parts));
      if (streams.has(request.url)) return response.writeHead(202).end(), answer(message, (text) => streams.get(request.url).write(`data: ${text}\n\n`));
      const session = {};
      if (message.method === "initialize" && !modern) sessions.add((session["mcp-session-id"] = fresh()));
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
  process.on("SIGUSR2", () => server.closeAllConnections());
  server.keepAliveTimeout = 600000;
  server.listen(Number(port), "127.0.0.1", 4096);
} else {
  let held = "", output = [];
  const flush = () => process.stdout.write(output.splice(0).join("\n") + "\n");
  const send = (text) => output.push(text) === 1 && queueMicrotask(flush);
  process.stdin.setEncoding("utf8").on("data", (chunk) => {
    if (!chunk.includes("\n")) return void (held += chunk);
    const lines = (held + chunk).split("\n");
    held = lines.pop();
    for (const line of lines) if (line) answer(JSON.parse(line), send);
  });
}
