"""Clients that cost little, and the loop that times them. All traffic stays on loopback."""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import count

import httptools
import msgspec

PREFIX = "io.modelcontextprotocol/"
CAPABILITIES = {"elicitation": {}}
INFO = {"name": "bench", "version": "1"}
MODERN, LEGACY = "2026-07-28", "2025-11-25"
encode = msgspec.json.encode
ids = count(1)


class Block(msgspec.Struct):
    text: str = ""


class Result(msgspec.Struct, rename="camel"):
    content: list[Block] = []
    is_error: bool = False
    structured_content: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    input_requests: dict | None = None
    request_state: str | None = None
    task_id: str | None = None


class Reply(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    result: Result | None = None


decode = msgspec.json.Decoder(Reply).decode


class Client:
    def __init__(self, revision, capabilities=CAPABILITIES):
        self.revision, self.capabilities = revision, capabilities
        envelope = {"protocolVersion": revision, "clientCapabilities": capabilities, "clientInfo": INFO}
        self.meta = {PREFIX + key: value for key, value in envelope.items()} if revision == MODERN else {}
        self._raw_meta = msgspec.Raw(encode(self.meta))

    async def open(self):
        if self.revision != MODERN:
            await self.request(
                "initialize", {"protocolVersion": self.revision, "capabilities": self.capabilities, "clientInfo": INFO}
            )
            await self.exchange(
                None, "notifications/initialized", None, b'{"jsonrpc":"2.0","method":"notifications/initialized"}'
            )

    def request(self, method, params):
        if self.meta:
            params["_meta"] = {**self.meta, **params["_meta"]} if "_meta" in params else self._raw_meta
        id = next(ids)
        body = encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        return self.exchange(id, method, params.get("name") or params.get("taskId"), body)

    async def call(self, tool="echo", size=0, **more):
        """Whether the reply is the right one for this very call."""
        params = {"name": tool, "arguments": {"text": (text := f"call {next(ids)}"), "size": size}, **more}
        result = await self.request("tools/call", dict(params))
        if result is not None and result.input_requests:
            answers = {key: {"action": "accept", "content": {}} for key in result.input_requests}
            result = await self.request(
                "tools/call", {**params, "requestState": result.request_state, "inputResponses": answers}
            )
        if result is None or result.is_error or not result.content or result.content[0].text != text:
            return False
        return tool != "table" or len(result.structured_content) > 100_000


class _Connection(asyncio.Protocol):
    def __init__(self, client):
        self.client, self.parser, self.parts, self.waiter = client, httptools.HttpResponseParser(self), [], None
        if client.revision != MODERN and not client.session:
            self.on_header = self._find_session
            self.parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def _find_session(self, name, value):
        if name.lower() == b"mcp-session-id":
            self.client.session = b"Mcp-Session-Id: %b\r\n" % value

    def on_body(self, body):
        self.parts.append(body)
        if self.client.on_chunk:
            self.client.on_chunk(body)

    def on_message_complete(self):
        body, self.parts = b"".join(self.parts), []
        if self.parser.should_keep_alive():
            self.client.idle.append(self)
        if not body.startswith(b"{"):
            body = body[body.rfind(b"data:") + 5 :].partition(b"\n")[0]
        try:
            reply = decode(body)
        except ValueError:
            reply = Reply()
        if not self.waiter.done():
            self.waiter.set_result(reply.result if reply.id == self.id else None)

    def connection_lost(self, error):
        if self in self.client.idle:
            self.client.idle.remove(self)
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)


class HttpClient(Client):
    on_chunk = None

    def __init__(self, port, revision, path="/mcp", token=None, **options):
        super().__init__(revision, **options)
        self.port, self.session, self.idle, self.connections = port, b"", [], []
        self.head = (
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
            f"Accept: application/json, text/event-stream\r\nMCP-Protocol-Version: {revision}\r\n"
            + (f"Authorization: Bearer {token}\r\n" if token else "")
        ).encode()

    async def exchange(self, id, method, name, body):
        loop = asyncio.get_running_loop()
        if self.idle:
            connection = self.idle.pop()
        else:
            _, connection = await loop.create_connection(lambda: _Connection(self), "127.0.0.1", self.port)
            self.connections.append(connection)
        routing = (
            (f"Mcp-Method: {method}\r\n" + (f"Mcp-Name: {name}\r\n" if name else "")).encode()
            if self.meta
            else self.session
        )
        connection.id, connection.waiter = id, loop.create_future()
        connection.transport.write(b"%b%bContent-Length: %d\r\n\r\n%b" % (self.head, routing, len(body), body))
        return await connection.waiter

    def close(self):
        for connection in self.connections:
            connection.transport.close()


class StdioClient(Client, asyncio.SubprocessProtocol):
    def __init__(self, revision, **options):
        super().__init__(revision, **options)
        self.waiting, self.held = {}, []

    def connection_made(self, transport):
        self.stdin = transport.get_pipe_transport(0)

    def pipe_data_received(self, fd, data):
        *lines, rest = data.split(b"\n")
        for line in lines:
            reply, self.held = decode(b"".join([*self.held, line])), []
            if reply.method is None and (waiter := self.waiting.pop(reply.id, None)) and not waiter.done():
                waiter.set_result(reply.result)
        self.held.append(rest)

    async def exchange(self, id, method, name, body):
        self.stdin.write(body + b"\n")
        if id is not None:
            waiter = self.waiting[id] = asyncio.get_running_loop().create_future()
            return await waiter
        return None

    def close(self):
        self.stdin.close()


@dataclass
class Timing:
    seconds: float = 0
    wrong: int = 0
    latencies: list = field(default_factory=list)

    @property
    def rate(self):
        return len(self.latencies) / self.seconds

    def percentile(self, share):
        """In milliseconds."""
        return sorted(self.latencies)[int(share * len(self.latencies))] * 1000 if self.latencies else float("nan")


async def timed(call, callers, seconds):
    """Repeat `call` from so many callers at once. Only those that return true count."""
    timing, began = Timing(), time.perf_counter()

    async def caller():
        while (start := time.perf_counter()) < began + seconds:
            if await call():
                timing.latencies.append(time.perf_counter() - start)
            else:
                timing.wrong += 1

    _, stuck = await asyncio.wait([asyncio.create_task(caller()) for _ in range(callers)], timeout=seconds + 60)
    for task in stuck:
        task.cancel()
    timing.seconds = time.perf_counter() - began
    return timing
