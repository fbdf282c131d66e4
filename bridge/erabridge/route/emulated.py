"""A session for a legacy client, kept by the bridge, on top of stateless requests."""

import asyncio
from collections.abc import Callable, Sequence

from erabridge.calls import Call, Origin, Question, Relay, Serve, ask_client, exchange, serve_later
from erabridge.limits import Limits
from erabridge.route.seat import Seat
from erabridge.route.subscriber import Subscriber
from erabridge_adapters.chain import Chain
from erabridge_adapters.change import Context
from erabridge_adapters.codec import Fields, Raw, encode, load, text
from erabridge_adapters.era import keys, logs, opening, questions
from erabridge_adapters.era.envelope import Envelope
from erabridge_adapters.messages import INTERNAL_ERROR, INVALID_PARAMS, Message, RpcError, request, result_of, success
from erabridge_adapters.methods import FIRST_NOTIFICATIONS
from erabridge_adapters.revisions import NEWEST_MODERN

_PAUSE_BETWEEN_SILENT_ROUNDS = 0.05


class EmulatedSession:
    def __init__(self, seat: Seat, serve_modern: Serve, notify: Callable[[Message], None], limits: Limits) -> None:
        self._seat, self._serve_modern, self._notify, self._limits = seat, serve_modern, notify, limits
        self.chain = Chain(seat.origin.revision, NEWEST_MODERN, Context())
        self._introduce(opening.envelope_for(seat.client.hello, NEWEST_MODERN))
        self._subscriber = Subscriber(self.send, self._tell_client)
        self._answered_here = {
            "initialize": self._initialize,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._subscribe,
        }

    def serve(self, call: Call) -> None:
        method = call.request.method
        if answer := self._answered_here.get(method):
            serve_later(call, answer(call))
        elif method == "ping":
            call.finish(success({}))
        elif method == "logging/setLevel":
            level = logs.checked_level(call.request.param("level"))
            self._introduce({**self.origin.envelope.meta, keys.LOG_LEVEL: level})
            call.finish(success({}))
        else:
            self._serve_modern(_Crossing(call, self))

    def notify(self, notification: Message) -> None:
        if notification.method not in FIRST_NOTIFICATIONS:
            self._notify(self.chain.to_server(notification))

    def close(self) -> None:
        self._subscriber.close()

    def send(self, message: Message, audience: Call | None = None) -> asyncio.Future[Message]:
        """A request in the client's name. The reply is in the modern revision."""
        return exchange(self._serve_modern, self.chain.to_server(message), self.origin, audience)

    async def converse(self, crossing: "_Crossing", reply: Message) -> Message:
        """Put each round of the server's questions to the client and retry, until the server has its result."""
        original = crossing.parent.request
        rounds = 0
        while reply.result is not None and load(reply.result.get("resultType")) == "input_required":
            if (rounds := rounds + 1) > self._limits.rounds:
                raise self._limits.reached("rounds")
            asked = questions.questions_in(reply.result)
            if not asked:
                await asyncio.sleep(_PAUSE_BETWEEN_SILENT_ROUNDS)
            answers = await self.answers_to(asked, crossing)
            reply = await self.send(questions.retry_of(original, reply.result, answers), crossing)
        return self.chain.to_client(reply, original)

    async def answers_to(self, asked: dict[str, Message], crossing: Call) -> Fields:
        for question in asked.values():
            self.for_client(question)  # None is asked unless all can be.
        answers = {}
        for key, answer in zip(asked, await ask_client(crossing, list(asked.values())), strict=True):
            if answer.result is None:
                words = f"The client did not answer the server's {asked[key].method}: {answer.complaint}"
                raise RpcError(INTERNAL_ERROR, words, {"clientError": answer.error})
            answers[key] = answer.result
        return answers

    def for_client(self, question: Message) -> Message:
        if lacking := questions.undeclared(question, self.origin.envelope.capabilities):
            words = f"The server needs capabilities that this client did not declare: {text(lacking)}"
            raise RpcError(INTERNAL_ERROR, words, {"requiredCapabilities": lacking})
        return self.chain.to_client(question)

    def _introduce(self, meta: Fields) -> None:
        self.chain.context.envelope = {key: Raw(encode(value)) for key, value in meta.items()}
        self.origin = Origin(self._seat.origin.caller, NEWEST_MODERN, Envelope(meta))

    def _tell_client(self, notification: Message) -> None:
        self._seat.client.emit(self.chain.to_client(notification))

    async def _discover(self) -> Message:
        reply = await self.send(request("server/discover"))
        if reply.result is not None:
            await self._subscriber.begin(reply.result.get("capabilities"))
        return reply

    async def _initialize(self, call: Call) -> Message:
        if (reply := await self._discover()).result is None:
            return self.chain.to_client(reply, request("server/discover"))
        result = {"protocolVersion": self.chain.client.name, **opening.initialized_from(reply.result)}
        return self.chain.to_client(success(result), call.request)

    async def _subscribe(self, call: Call) -> Message:
        if not isinstance(uri := call.request.param("uri"), str):
            raise RpcError(INVALID_PARAMS, f"{call.request.method} needs a string as uri")
        if not self._subscriber.has_begun:
            result_of(await self._discover())
        await (self._subscriber.add if call.request.method == "resources/subscribe" else self._subscriber.remove)(uri)
        return success({})


class _Crossing(Relay):
    def __init__(self, parent: Call, session: EmulatedSession) -> None:
        super().__init__(parent, session.chain.to_server(parent.request), session.origin)
        self._session = session
        self._translated: dict[Question, Question] | None = None

    def emit(self, notification: Message) -> None:
        self.parent.emit(self._session.chain.to_client(notification))

    def ask(self, questions: Sequence[Question]) -> None:
        self._translated = self._translated or {}
        for question in questions:
            try:
                self._translated[question] = self._translate(question)
            except RpcError as error:
                question.respond(error.reply)
        self.parent.ask([self._translated[question] for question in questions if question.is_open])

    def withdraw(self, question: Question) -> None:
        if self._translated and (translated := self._translated.pop(question, None)):
            self.parent.withdraw(translated)

    def finish(self, reply: Message) -> None:
        self.handler = None
        if reply.result is not None and load(reply.result.get("resultType")) == "input_required":
            if not self.cancelled:
                serve_later(self.parent, self._session.converse(self, reply))
        else:
            self.parent.finish(self._session.chain.to_client(reply, self.parent.request))

    def _translate(self, question: Question) -> Question:
        chain = self._session.chain
        asked = self._session.for_client(question.request)
        return Question(asked, lambda reply: question.respond(chain.to_server(reply, question.request)))
