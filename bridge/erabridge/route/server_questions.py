"""The questions that a legacy server has put on one connection, and has not yet had answered."""

from collections.abc import Callable

from erabridge.calls import Question
from erabridge.upstream.connection import Connection
from erabridge_adapters.chain import Chain
from erabridge_adapters.messages import Message, RequestId, RpcError

_MOST_OPEN = 100_000


class ServerQuestions:
    def __init__(self, connection: Connection, withdraw: Callable[[Question], None]) -> None:
        self._connection, self._withdraw = connection, withdraw
        self._open: dict[RequestId | None, Question] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def admit(self, request: Message, chain: Chain) -> Question | None:
        """The question in the client's revision, or None if it has been refused."""

        def respond(reply: Message) -> None:
            self._open.pop(request.id, None)
            self._connection.send(chain.to_server(reply, request).with_id(request.id))

        try:
            question = self._open[request.id] = Question(chain.to_client(request), respond)
        except RpcError as error:
            self._connection.send(error.reply.with_id(request.id))
            return None
        question.on_drop = lambda: self._open.pop(request.id, None)
        if len(self._open) > _MOST_OPEN:
            question.refuse("Too many questions are open")
        return question if question.is_open else None

    def cancelled(self, notification: Message) -> None:
        id = notification.param("requestId")
        if isinstance(id, RequestId) and (question := self._open.pop(id, None)):
            question.drop()
            self._withdraw(question)

    def drop_all(self) -> None:
        questions, self._open = self._open, {}
        for question in questions.values():
            question.drop()
            self._withdraw(question)
