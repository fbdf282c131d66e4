"""A legacy client with a legacy server's session to itself."""

from erabridge.calls import Call, Relay
from erabridge.route.seat import Seat
from erabridge.route.server_questions import ServerQuestions
from erabridge.upstream.connection import Connection
from erabridge_adapters.chain import Chain
from erabridge_adapters.era import questions
from erabridge_adapters.era.logs import is_log
from erabridge_adapters.messages import METHOD_NOT_FOUND, Message, success


class DirectSession:
    def __init__(self, seat: Seat, connection: Connection) -> None:
        self.seat, self.connection = seat, connection
        self.chain = Chain(seat.origin.revision, connection.revision)
        self._questions = ServerQuestions(connection, seat.client.withdraw)
        connection.keeps_tokens = True
        connection.attach(self)

    @property
    def is_busy(self) -> bool:
        return bool(self._questions) or self.seat.client.is_listening

    def serve(self, call: Call) -> None:
        if call.request.method == "initialize":
            result = {**self.connection.greeting, "protocolVersion": self.chain.client.name}
            return call.finish(self.chain.to_client(success(result), call.request))
        self.connection.holds_state = True
        return self.connection.start(_Forward(call, self))

    def notify(self, notification: Message) -> None:
        self.connection.send(self.chain.to_server(notification))

    def close(self) -> None:
        self.connection.close()

    def heard(self, message: Message, during: Call | None) -> None:
        if message.method == "notifications/cancelled":
            return self._questions.cancelled(message)
        if during is not None and during.cancelled and message.method == "notifications/progress":
            return None
        if during is None and (message.id is not None or is_log(message)):
            # Every stream leads to the same client. A running call's is sure to be read, and in order with its result.
            during = self.connection.newest_call
        audience = self.seat.client if during is None or during.cancelled else during
        if message.id is None:
            audience.emit(self.chain.to_client(message))
        elif question := self._questions.admit(message, self.chain):
            capabilities = self.seat.client.hello.get("capabilities")
            if self.chain.client is not self.chain.server and questions.undeclared(question.request, capabilities):
                question.refuse(
                    f"The client did not declare that it can answer this {message.method}", METHOD_NOT_FOUND
                )
            else:
                audience.ask([question])
        return None

    def disconnected(self, reason: str) -> None:
        self._questions.drop_all()
        self.seat.vacate(self)


class _Forward(Relay):
    def __init__(self, parent: Call, session: DirectSession) -> None:
        super().__init__(parent, session.chain.to_server(parent.request))
        self._session = session

    def finish(self, reply: Message) -> None:
        self.handler = None
        self.parent.finish(self._session.chain.to_client(reply, self.parent.request))

    def bounce(self, reply: Message) -> None:
        self._session.seat.vacate(self._session)
        self.parent.resend(self._session.seat.serve, reply)
