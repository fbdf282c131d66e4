"""The HTTP front as an ASGI app."""

from collections.abc import Iterable
from typing import Self

from erabridge.calls import ANYONE
from erabridge.front.asgi import ClientLeftError, Http, HttpError, Receive, Scope, Send
from erabridge.front.desk import Desk
from erabridge.front.endpoints import Endpoints
from erabridge.front.guard import Guard
from erabridge.options import Options, StartError
from erabridge.trace import Trace
from erabridge_adapters.messages import RpcError

_READY_WAIT = 5.0


class Bridge:
    """An ASGI app that serves one server to clients of every revision, at `/mcp` and `/sse`.

    An app that is mounted in another gets no lifespan events. Use it there with `async with`, so that the server's
    processes are ended in good order.
    """

    def __init__(
        self,
        options: Options,
        *,
        allow_origins: Iterable[str] = (),
        public_url: str | None = None,
        _trace: Trace | None = None,
    ) -> None:
        self._guard = Guard(allow_origins, public_url)
        self._desk = Desk(options, one_client=False, trace=_trace)
        self._endpoints = Endpoints(self._desk)
        self._is_open = False

    async def __aenter__(self) -> Self:
        if not self._is_open:
            self._is_open = True
            await self._desk.open()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._desk.drain()
        self._endpoints.sessions.close_all()
        await self._desk.close()

    async def is_ready(self) -> bool:
        """Whether the server answers now. This is what `/readyz` reports."""
        return await self._desk.route.answers(_READY_WAIT)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            if scope["type"] == "lifespan":
                await self._live(receive, send)
            return
        http = Http(scope, receive, send)
        path = scope["path"]
        if root := scope.get("root_path"):
            path = path.removeprefix(root)
        place = path.strip("/")
        try:
            if handler := self._endpoints.handlers.get((place, scope["method"])):
                self._guard.check(http)
                await handler(http, ANYONE)
            else:
                await self._serve_other(http, place)
        except RpcError as error:
            if self._desk.trace:
                self._desk.trace.show_sent(error.reply)
            http.response_headers += error.headers if isinstance(error, HttpError) else ()
            await http.respond_json(error.status if isinstance(error, HttpError) else 400, error.reply)
        except ClientLeftError:
            pass

    async def _serve_other(self, http: Http, place: str) -> None:
        # Probes come with the address of a pod or a container as their Host, and learn nothing but this.
        if place == "healthz":
            return await http.respond_json(200, {"status": "alive"})
        if place == "readyz":
            is_ready = await self.is_ready()
            return await http.respond_json(200 if is_ready else 503, {"status": "ready" if is_ready else "not ready"})
        self._guard.check(http)
        if http.scope["method"] == "OPTIONS":
            return await self._guard.answer_preflight(http)
        if methods := ", ".join(method for known, method in self._endpoints.handlers if known == place):
            raise HttpError(405, f"This endpoint takes {methods}", headers=[(b"allow", methods.encode())])
        raise HttpError(404, "Nothing is here. The MCP endpoint is /mcp.")

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.__aenter__()
        except StartError as error:
            return await send({"type": "lifespan.startup.failed", "message": str(error)})
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self.__aexit__()
        return await send({"type": "lifespan.shutdown.complete"})
