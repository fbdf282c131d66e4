"""Clients that outlast a request, and so must follow when their side changes."""

import asyncio
from collections.abc import Callable

from erabridge.awaiting import exchange
from erabridge.calls import Call, Origin
from erabridge.fleet.backend import Backend
from erabridge.fleet.meter import LegacyUse
from erabridge.route.seat import StandingOrders
from erabridge_adapters.codec import Fields, dig
from erabridge_adapters.era import subscriptions
from erabridge_adapters.era.errors import CALLERS_MISTAKES
from erabridge_adapters.messages import Message, request


def _is_servers_fault(reply: Message) -> bool:
    return reply.error is not None and reply.code not in CALLERS_MISTAKES


class Visitor:
    """A legacy client's session."""

    def __init__(self, origin: Origin, position: float, home: Backend, use: LegacyUse) -> None:
        self.origin, self.position, self.home, self.use = origin, position, home, use
        self.orders = StandingOrders()
        self.lacks_orders = False
        self._lists: Fields = {}
        self._levels: dict[Backend, Message] = {}

    def greeted(self, reply: Message) -> None:
        self._lists = subscriptions.list_changes_offered(dig(reply.result, "capabilities"))

    def visit(self, backend: Backend) -> None:
        """A side that takes single calls needs the log level, but not the subscriptions."""
        if (level := self.orders.level) is not None and self._levels.get(backend) is not level:
            self._levels[backend] = level
            exchange(backend.gate.serve, level, self.origin)

    def move(self, home: Backend) -> None:
        left, self.home = self.home, home
        self._levels.clear()
        self.place_orders(home)
        for order in self.orders.values():
            if order is not self.orders.level:
                exchange(left.gate.serve, request("resources/unsubscribe", order.params), self.origin)
        self.announce_changes()

    def announce_changes(self) -> None:
        assert self.origin.client is not None
        for change in subscriptions.list_changes(self._lists):
            self.origin.client.emit(change)

    def place_orders(self, home: Backend) -> None:
        def placed(reply: asyncio.Future[Message]) -> None:
            if home is self.home and home.health == "down" and _is_servers_fault(reply.result()):
                self.lacks_orders = True

        self.lacks_orders = False
        for order in self.orders.values():
            exchange(home.gate.serve, order, self.origin).add_done_callback(placed)


class Listener:
    """A modern client's listen request. Its stream stays open while the one behind it is replaced."""

    def __init__(
        self,
        call: Call,
        position: float,
        forget: Callable[["Listener"], object],
        turned_away: Callable[["Listener", Backend, Message], object],
    ) -> None:
        self.call, self.position, self._forget, self._turned_away = call, position, forget, turned_away
        self.home: Backend | None = None
        """None while it waits for a side that is down."""
        self._stream: _Stream | None = None
        self._lists = subscriptions.lists_in(subscriptions.filter_of(call.request))
        self._is_acknowledged = False
        call.handler = self

    def move(self, home: Backend) -> None:
        left, self.home, self._stream = self._stream, home, _Stream(self)
        self._stream.hand_to(home.gate.serve)
        if left is not None:
            left.cancel("The server was replaced")

    def announce_changes(self) -> None:
        for change in subscriptions.list_changes(self._lists) if self._is_acknowledged else ():
            self.call.emit(subscriptions.tagged(change, self.call.request))

    def heard(self, notification: Message) -> None:
        if notification.method != subscriptions.ACKNOWLEDGED:
            self.call.emit(notification)
        elif self._is_acknowledged:
            self.announce_changes()
        else:
            self._is_acknowledged = True
            granted = (notification.param("notifications") or {}) | self._lists
            self.call.emit(notification.with_params({"notifications": granted}))

    def ended(self, reply: Message) -> None:
        if self.home is not None and _is_servers_fault(reply):
            if self._stream is not None and not self._stream.was_taken:  # A proxy may cut any long stream.
                self._turned_away(self, self.home, reply)
            # The client's own stream is sound, and a move or a rollback may yet give it a server.
            if self._is_acknowledged and (self.home.side == "next" or self.home.health == "down"):
                self.home = self._stream = None
                return
        self._forget(self)
        self.call.finish(reply)

    def cancel(self, reason: str | None = None) -> None:
        self._forget(self)
        if self._stream is not None:
            self._stream.cancel(reason)


class _Stream(Call):
    was_taken = False

    def __init__(self, listener: Listener) -> None:
        super().__init__(listener.call.request, listener.call.origin)
        self._listener = listener

    def emit(self, notification: Message) -> None:
        if not self.cancelled:
            self.was_taken = True
            self._listener.heard(notification)

    def finish(self, reply: Message) -> None:
        if not self.cancelled:
            self._listener.ended(reply)
