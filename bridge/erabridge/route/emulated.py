"""A session for a legacy client, kept by the bridge, on top of stateless requests."""

import asyncio
from collections.abc import Callable, Sequence

from erabridge.awaiting import exchange, serve_later
from erabridge.calls import Call, Origin, Question, Relay, Serve
from erabridge.limits import Limits
from erabridge.route.rounds import RisingProgress, final_reply, is_interim
from erabridge.route.seat import Seat
from erabridge.route.subscriber import Subscriber
from erabridge.route.tasks.board import Board
from erabridge.route.tasks.legacy_face import LegacyFace, Lists
from erabridge_adapters.chain import Chain
from erabridge_adapters.change import Context
from erabridge_adapters.codec import Fields, Raw, dig, edit, encode
from erabridge_adapters.era import keys, logs, opening, questions, tasks
from erabridge_adapters.era.envelope import Envelope
from erabridge_adapters.messages import INVALID_PARAMS, METHOD_NOT_FOUND, Message, RpcError, request, result_of, success
from erabridge_adapters.methods import FIRST_NOTIFICATIONS
from erabridge_adapters.revisions import NEWEST_MODERN


class EmulatedSession:
    def __init__(self, seat: Seat, serve_modern: Serve, notify: Callable[[Message], None], limits: Limits) -> None:
        self._seat, self._serve_modern, self._notify, self.limits = seat, serve_modern, notify, limits
        self.chain = Chain(seat.origin.revision, NEWEST_MODERN, Context())
        self._introduce(opening.envelope_for(seat.client.hello, NEWEST_MODERN))
        self._subscriber = Subscriber(self.send, lambda news: seat.client.emit(self.chain.to_client(news)))
        self._initialized: Fields = {}
        self.tasks: LegacyFace | None = None

    async def open(self, board: Board, lists: Lists) -> None:
        discover = request("server/discover")
        reply = await self.send(discover)
        discovery = result_of(reply if reply.error is None else self.chain.to_client(reply, discover))
        self._initialized = {"protocolVersion": self.chain.client.name, **opening.initialized_from(discovery)}
        if tasks.has_extension(discovery.get("capabilities")):
            meta = self.origin.envelope.meta
            self._introduce({**meta, keys.CAPABILITIES: tasks.with_extension(meta[keys.CAPABILITIES])})
            if self.chain.client.experimental_tasks:
                self.tasks = LegacyFace(board, self._seat.client, self.chain, self.send, self.limits, lists=lists)
                self._initialized["capabilities"] = tasks.with_experimental(
                    self._initialized["capabilities"], lists=bool(lists)
                )
        try:
            await self._subscriber.begin(discovery.get("capabilities"))
        except asyncio.CancelledError:
            self.close()
            raise

    def serve(self, call: Call) -> None:
        method = call.request.method
        if method == "initialize":
            call.finish(self.chain.to_client(success(self._initialized), call.request))
        elif method == "ping":
            call.finish(success({}))
        elif method == "logging/setLevel":
            level = logs.checked_level(call.request.param("level"))
            self._introduce({**self.origin.envelope.meta, keys.LOG_LEVEL: level})
            call.finish(success({}))
        elif method in ("resources/subscribe", "resources/unsubscribe"):
            serve_later(call, self._subscribe(call.request))
        elif method in tasks.LEGACY_METHODS or method in tasks.MODERN_METHODS:
            if self.tasks is None or method not in tasks.LEGACY_METHODS:
                raise RpcError(METHOD_NOT_FOUND, f"Method not found: {method}")
            serve_later(call, self.tasks.serve(call))
        elif self.tasks is not None and method == "tools/call" and call.request.param("task") is not None:
            serve_later(call, self.tasks.begin(call, Call(call.request, self.origin)))
        else:
            self._serve_modern(_Crossing(call, self))

    def notify(self, notification: Message) -> None:
        if notification.method not in FIRST_NOTIFICATIONS and notification.method != tasks.LEGACY_NOTIFICATION:
            self._notify(self.chain.to_server(notification))

    def close(self) -> None:
        self._subscriber.close()
        if self.tasks is not None:
            self.tasks.close()

    def send(self, message: Message, audience: Call | None = None) -> asyncio.Future[Message]:
        """A request in the client's name. The reply is in the modern revision."""
        return exchange(self._serve_modern, self.chain.to_server(message), self.origin, audience)

    def _introduce(self, meta: Fields) -> None:
        self.chain.context.envelope = {key: Raw(encode(value)) for key, value in meta.items()}
        self.origin = Origin(self._seat.origin.caller, NEWEST_MODERN, Envelope(meta))

    async def _subscribe(self, order: Message) -> Message:
        if not isinstance(uri := order.param("uri"), str):
            raise RpcError(INVALID_PARAMS, f"{order.method} needs a string as uri")
        await (self._subscriber.add if order.method == "resources/subscribe" else self._subscriber.remove)(uri)
        return success({})


class _Crossing(Relay, RisingProgress):
    def __init__(self, parent: Call, session: EmulatedSession) -> None:
        super().__init__(parent, session.chain.to_server(parent.request), session.origin)
        self._session = session
        self._translated: dict[Question, Question] | None = None

    def emit(self, notification: Message) -> None:
        if self.admits(notification):
            self.parent.emit(self._session.chain.to_client(notification))

    def ask(self, asked: Sequence[Question]) -> None:
        try:
            translated = {question: self._translate(question) for question in asked}
        except RpcError as error:
            # The call cannot succeed, so the user is spared the others too.
            for question in asked:
                question.respond(error.reply)
            return
        self._translated = {old: new for old, new in (self._translated or {}).items() if new.is_open} | translated
        self.parent.ask(list(translated.values()))

    def withdraw(self, question: Question) -> None:
        if self._translated and (translated := self._translated.pop(question, None)):
            self.parent.withdraw(translated)

    def finish(self, reply: Message) -> None:
        self.handler = None
        if not is_interim(reply):
            self.parent.finish(self._for_client(reply))
        elif not self.cancelled:
            serve_later(self.parent, self._carry_on(reply))
        elif dig(reply.result, "resultType") == "task":
            self._session.send(request("tasks/cancel", {"taskId": dig(reply.result, "taskId")}))

    async def _carry_on(self, interim: Message) -> Message:
        session = self._session
        return self._for_client(await final_reply(session.send, self.parent.request, interim, self, session.limits))

    def _for_client(self, reply: Message) -> Message:
        reply = self._session.chain.to_client(reply, self.parent.request)
        if self._session.tasks is not None and self.request.method == "tools/list" and reply.result is not None:
            edit(reply.result, "tools", tasks.make_optional)
        return reply

    def _translate(self, question: Question) -> Question:
        chain = self._session.chain
        if refusal := questions.refusal(question.request, self.origin.envelope.capabilities):
            result_of(refusal)  # Raises it.
        return Question(
            chain.to_client(question.request), lambda reply: question.respond(chain.to_server(reply, question.request))
        )
