"""A modern server, reached over one connection for all of a caller's requests."""

from erabridge import log
from erabridge.awaiting import serve_later
from erabridge.calls import Call, Relay, Serve
from erabridge.route.notices import deliver_notice
from erabridge.route.tool_index import ToolIndex
from erabridge.upstream.connection import Connection
from erabridge_adapters.chain import Chain
from erabridge_adapters.change import Context
from erabridge_adapters.codec import dig, fields, items
from erabridge_adapters.era import headers
from erabridge_adapters.era.errors import HEADER_MISMATCH
from erabridge_adapters.era.subscriptions import LISTEN
from erabridge_adapters.messages import Message, request, success
from erabridge_adapters.revisions import BY_NAME, MODERN
from erabridge_adapters.tools import UNKNOWN_TOOL, Tool


class ModernBackend:
    is_busy = False

    def __init__(self, connection: Connection, reroute: Serve, one_client: bool) -> None:
        self.connection, self.reroute = connection, reroute
        self.context = Context()
        self.chains = {revision: Chain(revision, connection.revision, self.context) for revision in MODERN.values()}
        self.tools = ToolIndex(self.context.tools, connection.request)
        self.sends_headers = connection.link.has_streams
        self._one_client = one_client
        connection.holds_state = True
        connection.attach(self)

    def serve(self, call: Call) -> None:
        tool: Tool | None = UNKNOWN_TOOL
        if call.request.method == "tools/call" and (self.sends_headers or call.origin.headers is not None):
            tool = self.tools.look_up(call.request)
        if tool is None:
            serve_later(call, self._forward_once_listed(call))
        else:
            self._forward(call, tool)

    def heard(self, message: Message, during: Call | None) -> None:
        running = [during] if during else (call for call in self.connection.calls if call.request.method != LISTEN)
        deliver_notice(message, running, self._one_client)

    def disconnected(self, reason: str) -> None:
        pass

    async def resend_if_headers_differ(self, call: Call, known: Tool, refusal: Message) -> Message | None:
        """If they do not, the error may be the tool's own, and then the tool has run."""
        self.tools.changed()
        if (await self._fetch_tool(call)).headers == known.headers:
            return refusal
        call.resend(self.reroute, refusal)
        return None

    async def _forward_once_listed(self, call: Call) -> None:
        self._forward(call, await self._fetch_tool(call))

    async def _fetch_tool(self, call: Call) -> Tool:
        listing = request("tools/list", {"_meta": call.origin.envelope.introduction})
        return await self.tools.fetch(call.request, self.chains[call.origin.revision].to_server(listing).params or {})

    def _forward(self, call: Call, tool: Tool) -> None:
        received = call.origin.headers
        if tool.headers and received is not None:
            headers.check_param_headers(call.request, tool, received)
        mirrored = None
        if self.sends_headers and (tool.headers or received):
            mirrored = headers.param_headers(call.request, tool, received)
        self.connection.start(_Forward(call, self, tool), mirrored)


class _Forward(Relay):
    def __init__(self, parent: Call, backend: ModernBackend, tool: Tool) -> None:
        self._backend, self._tool = backend, tool
        self._chain = backend.chains[parent.origin.revision]
        super().__init__(parent, self._chain.to_server(parent.request))

    def emit(self, notification: Message) -> None:
        if notification.method == "notifications/tools/list_changed":
            self._backend.tools.changed()
        self.parent.emit(self._chain.to_client(notification))

    def finish(self, reply: Message) -> None:
        self.handler = None
        method = self.request.method
        reply = self._chain.to_client(reply, self.parent.request)
        if (result := reply.result) is None:
            if reply.code == HEADER_MISMATCH and method == "tools/call" and self._backend.sends_headers:
                return serve_later(self.parent, self._backend.resend_if_headers_differ(self.parent, self._tool, reply))
        elif method == "server/discover":
            reply = success({**result, "supportedVersions": list(BY_NAME)})
        elif method == "tools/list" and self._backend.sends_headers and self._backend.context.tools.has_special_tools:
            tools = items(result.get("tools")) or ()
            reply = success({**result, "tools": [tool for tool in tools if self._is_callable(tool)]})
        return self.parent.finish(reply)

    def bounce(self, reply: Message) -> None:
        self.parent.resend(self._backend.reroute, reply)

    def _is_callable(self, entry: object) -> bool:
        tool = fields(entry)
        if fault := self._backend.context.tools.called_by(tool).header_fault:
            log.warning("hid a tool whose header annotation is invalid", tool=dig(tool, "name"), fault=fault)
        return fault is None
