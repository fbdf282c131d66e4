"""One HTTP request, as ASGI hands it over."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Self

from erabridge.limits import Limits
from erabridge_adapters.codec import encode
from erabridge_adapters.messages import INVALID_REQUEST, Message, RequestId, RpcError

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")


class HttpError(RpcError):
    def __init__(self, status: int, message: str, id: RequestId | None = None, headers: Headers | None = None) -> None:
        super().__init__(INVALID_REQUEST, message, id=id)
        self.status, self.headers = status, headers or []

    @classmethod
    def carrying(cls, status: int, reply: Message, request: Message | None = None) -> Self:
        """An error reply that was made elsewhere, with a status and the id of the request that it answers."""
        error = cls(status, reply.complaint)
        error.reply = reply.with_id(None if request is None else request.id)
        return error


class ClientLeftError(Exception):
    pass


class Http:
    on_refusal: Callable[[], object] | None = None
    """Set where the server judges the caller's credential, so that its refusal is passed on as one."""
    content = b""
    """The body, once it has been read."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self.receive, self.send = scope, receive, send
        self.response_headers: Headers = []
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        if len(self.headers) != len(scope["headers"]):
            # A proxy may have acted on the first of two, so the last must not pass for the only one.
            self.headers = {}
            for name, value in scope["headers"]:
                if self.headers.setdefault(name, value) != value:
                    self.headers[name] += b", " + value

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    def challenge(self, challenge: str | None) -> None:
        if challenge and challenge.isprintable():
            self.response_headers.append((b"www-authenticate", challenge.encode("latin-1", "replace")))

    async def body(self, limits: Limits) -> bytes:
        if self.content:
            return self.content
        event = await self.receive()
        first: bytes = event.get("body", b"")
        parts, size = [first], len(first)
        while size <= limits.message_size and event.get("more_body"):
            event = await self.receive()
            parts.append(event.get("body", b""))
            size += len(parts[-1])
        if event["type"] == "http.disconnect":
            raise ClientLeftError
        if size > limits.message_size:
            raise HttpError.carrying(413, limits.reached("message_size").reply)
        self.content = b"".join(parts)
        return self.content

    async def until_the_client_leaves(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def respond(self, status: int, body: bytes = b"", content_type: tuple[bytes, bytes] = JSON) -> None:
        headers = self.response_headers
        if body:
            headers += (content_type, (b"content-length", b"%d" % len(body)))
        elif status != 204:
            headers.append((b"content-length", b"0"))
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        await self.send({"type": "http.response.body", "body": body})

    async def respond_json(self, status: int, value: object) -> None:
        await self.respond(status, encode(value))
