"""Filters, which edit what passes between a client and the route."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache

from erabridge.calls import Call, LegacyClient, Origin, Question, Relay, Serve
from erabridge_adapters.codec import Fields
from erabridge_adapters.era.envelope import envelope_of
from erabridge_adapters.messages import Message, RpcError


class Filter:
    methods: Collection[str] | None = None
    """The requests that it sees, with all that answers them. None means all."""

    def sees(self, method: str) -> bool:
        return self.methods is None or method in self.methods

    def request(self, request: Message, origin: Origin) -> Message:
        return request

    def reply(self, reply: Message, request: Message, origin: Origin) -> Message:
        """`request` is as the client sent it."""
        return reply

    def news(self, message: Message, origin: Origin) -> Message:
        """A notification or a question. To raise RpcError keeps it from the client."""
        return message

    def hello(self, hello: Fields) -> Fields:
        """The params of a legacy client's `initialize`."""
        return hello


class Screen:
    def __init__(self, filters: Sequence[Filter], onward: Serve) -> None:
        self._filters, self._onward = filters, onward
        self._origins: dict[LegacyClient, Origin] = {}
        self._filters_for = lru_cache(lambda method: [each for each in filters if each.sees(method)])

    def serve(self, call: Call) -> None:
        request, origin = call.request, call.origin
        if origin.client is not None:
            origin = self._origins.get(origin.client) or self.origin_for(origin)
        filters = self._filters_for(request.method)
        for each in filters:
            request = each.request(request, origin)
        if origin.client is None and request is not call.request:
            origin = replace(origin, envelope=envelope_of(request))
        screened = _Screened(call, request, origin)
        screened.filters = filters
        screened.hand_to(self._onward)

    def origin_for(self, origin: Origin) -> Origin:
        """A legacy client is also told things outside any call, so the route is given a stand-in for it."""
        client = origin.client
        if client is not None and client not in self._origins:
            self._origins[client] = replace(origin, client=_ScreenedClient(client, origin, self._filters))
            client.farewells.append(lambda: self._origins.pop(client))
        return origin if client is None else self._origins[client]


class _Screened(Relay):
    filters: Sequence[Filter]

    def emit(self, notification: Message) -> None:
        _emit(self.filters, notification, self.origin, self.parent.emit)

    def ask(self, questions: Sequence[Question]) -> None:
        if passed := _passed(self.filters, questions, self.origin):
            self.parent.ask(passed)

    def finish(self, reply: Message) -> None:
        self.handler = None
        for each in self.filters:
            reply = each.reply(reply, self.parent.request, self.origin)
        self.parent.finish(reply)


class _ScreenedClient:
    def __init__(self, client: LegacyClient, origin: Origin, filters: Sequence[Filter]) -> None:
        self._client, self._origin, self._filters = client, origin, filters
        self.farewells, self.hello = client.farewells, client.hello
        for each in filters:
            self.hello = each.hello(self.hello)

    @property
    def is_listening(self) -> bool:
        return self._client.is_listening

    def emit(self, notification: Message) -> None:
        _emit(self._filters, notification, self._origin, self._client.emit)

    def ask(self, questions: Sequence[Question], send: Callable[[Message], None] | None = None) -> None:
        self._client.ask(_passed(self._filters, questions, self._origin), send)

    def withdraw(self, question: Question) -> None:
        self._client.withdraw(question)


def _screened(filters: Sequence[Filter], message: Message, origin: Origin) -> Message:
    for each in filters:
        message = each.news(message, origin)
    return message


def _emit(filters: Sequence[Filter], notification: Message, origin: Origin, emit: Callable[[Message], None]) -> None:
    try:
        notification = _screened(filters, notification, origin)
    except RpcError:
        return
    emit(notification)


def _passed(filters: Sequence[Filter], questions: Sequence[Question], origin: Origin) -> list[Question]:
    for question in questions:
        try:
            question.request = _screened(filters, question.request, origin)
        except RpcError as error:
            question.respond(error.reply)
    return [question for question in questions if question.is_open]
