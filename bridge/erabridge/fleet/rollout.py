"""Gives each of a server's requests to one of its backends."""

import asyncio
import hashlib
import random
import time
from collections import deque
from functools import lru_cache

from erabridge.access.gate import Gate
from erabridge.access.sealing import handle_in
from erabridge.background import spawn
from erabridge.calls import ANYONE, Call, Caller, LegacyClient, Observer, Origin
from erabridge.fleet.backend import Backend, Routed
from erabridge.fleet.followers import Listener, Visitor
from erabridge.fleet.meter import Meter
from erabridge.fleet.plan import Plan
from erabridge.fleet.progress import Progress
from erabridge.fleet.trial import Trial
from erabridge.host import Host
from erabridge.options import Options
from erabridge.route.seat import STANDING_ORDERS, StandingOrder
from erabridge_adapters.era.errors import CALLERS_MISTAKES
from erabridge_adapters.era.subscriptions import LISTEN
from erabridge_adapters.messages import INVALID_REQUEST, Message, RpcError
from erabridge_adapters.methods import CARRIERS

_LAST = 99.9999
"""The position of the one anonymous caller. A position below the share is on `next`."""
_MOST_FORMER = 8


class Rollout:
    def __init__(self, plan: Plan, host: Host) -> None:
        self.plan, self._host = plan, host
        self.meter, self.trial = Meter(), Trial()
        self.current: Backend | None = None
        self.next: Backend | None = None
        self.retired: list[Backend] = []
        self.former: deque[Backend] = deque(maxlen=_MOST_FORMER)
        """Closed here, but another replica may still serve what they gave out."""
        self.listeners: set[Listener] = set()
        self._visitors: dict[LegacyClient, Visitor] = {}

    @property
    def options(self) -> Options:
        return self.plan.current

    @property
    def progress(self) -> Progress | None:
        return self.trial.progress

    @property
    def backends(self) -> list[Backend]:
        return [backend for backend in (self.current, self.next, *self.retired) if backend is not None]

    @property
    def gates(self) -> list[Gate]:
        return [backend.gate for backend in self.backends]

    def prepare(self, plan: Plan) -> list[Backend]:
        """A backend for each of a plan's versions, if possible one that runs. Raises StartError, changing nothing."""
        next_stays = plan.next and self.plan.next and plan.next.edition == self.plan.next.edition
        current = self._backend_for(plan.current, "current", taken=self.next if next_stays else None)
        return [current, self._backend_for(plan.next.options, "next", taken=current)] if plan.next else [current]

    def apply(self, plan: Plan, backends: list[Backend], progress: Progress | None) -> None:
        """With no backends the server is removed."""
        self.plan, self.retired = plan, [backend for backend in self.backends if backend not in backends]
        self.current, self.next, *_ = *backends, None, None
        for backend in self.retired:
            backend.side = "retired"
        for backend, side, options in zip(backends, ("current", "next"), plan.versions, strict=False):
            backend.side = side
            if backend.gate.options != options:
                self._reconfigure(backend, options)
        self.trial.follow(self.next, progress)
        self.settle()

    def settle(self) -> None:
        """Move the sessions and the listeners whose side has changed."""
        if self.current is None:
            return
        for visitor in self._visitors.values():
            if (home := self.at(visitor.position)) is not visitor.home:
                visitor.move(home)
            elif visitor.lacks_orders:
                visitor.place_orders(home)
        for listener in list(self.listeners):
            if (home := self._home_of(listener)) is not listener.home:
                listener.move(home)

    def at(self, position: float) -> Backend:
        if self.next is not None and (progress := self.progress) is not None and position < progress.share:
            return self.next
        if self.current is None:
            raise RpcError(INVALID_REQUEST, "This server was removed from the bridge")
        return self.current

    def position_of(self, caller: Caller) -> float:
        return _LAST if caller is ANYONE else _position(self.options.name, caller.name)

    def serve(self, call: Call) -> None:
        origin = call.origin
        if origin.client is not None:
            self._serve_visitor(call, self._visitors.get(origin.client) or self._admit(origin.client, origin))
        elif call.request.method == LISTEN:
            self._listen(call)
        else:
            self._forward(call, self.position_of(origin.caller), None)

    def notify(self, notification: Message, origin: Origin) -> None:
        visitor = origin.client and self._visitors.get(origin.client)
        self.at(visitor.position if visitor else self.position_of(origin.caller)).gate.notify(notification, origin)

    def tidy(self) -> None:
        for backend in self.backends:
            backend.forget_expired()
        self.trial.count_stalls()
        if self._has_strays():
            self.settle()
        if unneeded := [backend for backend in self.retired if not backend.is_needed]:
            if self.current is None and len(unneeded) == len(self.retired):
                return  # The whole server is closed with its desk.
            self.retired = [backend for backend in self.retired if backend not in unneeded]
            self.former += unneeded
            self.settle()
            for backend in unneeded:
                spawn(backend.gate.close())

    async def open(self) -> None:
        """Servers start on demand."""

    async def close(self) -> None:
        await asyncio.gather(*(gate.close() for gate in self.gates))

    def _backend_for(self, options: Options, side: str, taken: Backend | None) -> Backend:
        fitting = [backend for backend in self.backends if backend is not taken and backend.gate.can_take(options)]
        if not fitting:
            return Backend(options, self._host, self.meter)
        best = min(fitting, key=lambda each: (each.side == "retired", each.gate.options != options, each.side != side))
        best.gate.prepare(options)
        return best

    def _reconfigure(self, backend: Backend, options: Options) -> None:
        backend.gate.reconfigure(options)
        followers: list[Visitor | Listener] = [*self._visitors.values(), *self.listeners]
        for follower in followers:
            if follower.home is backend:
                follower.announce_changes()

    def _has_strays(self) -> bool:
        """Whether some could not follow, since their new side was down."""
        return any(listener.home is None for listener in self.listeners) or any(
            visitor.lacks_orders for visitor in self._visitors.values()
        )

    def _admit(self, client: LegacyClient, origin: Origin) -> Visitor:
        position = random.random() * 100 if origin.caller is ANYONE else self.position_of(origin.caller)
        home = self.at(position)
        visitor = self._visitors[client] = Visitor(origin, position, home, self.meter.use_by(origin))
        client.farewells.append(lambda: self._visitors.pop(client))
        return visitor

    def _serve_visitor(self, call: Call, visitor: Visitor) -> None:
        visitor.use.note()
        if call.request.method in STANDING_ORDERS:
            call = StandingOrder(call, visitor.orders)
        self._forward(call, visitor.position, visitor)

    def _listen(self, call: Call) -> None:
        listener = Listener(call, self.position_of(call.origin.caller), self.listeners.discard, self.trial.turned_away)
        home = self._home_of(listener)
        self.listeners.add(listener)
        listener.move(home)

    def _forward(self, call: Call, position: float, visitor: Visitor | None) -> None:
        is_compared = self.next is not None and call.request.method in CARRIERS
        if is_compared and self.plan.stateless:
            position = random.random() * 100
        handle = handle_in(call.request)
        backend = (handle and self._owner(call, handle)) or self.at(position)
        if visitor is not None and backend is not visitor.home:
            visitor.visit(backend)
        routed = Routed(call, self._ended)
        routed.backend, routed.position, routed.handle, routed.visitor = backend, position, handle, visitor
        backend.running += 1
        if is_compared:
            self.trial.stalls.began(routed)
        routed.hand_to(backend.gate.serve)

    def _home_of(self, listener: Listener) -> Backend:
        handle = handle_in(listener.call.request)
        return (handle and self._owner(listener.call, handle)) or self.at(listener.position)

    def _owner(self, call: Call, handle: str) -> Backend | None:
        backends = self.backends
        return next((backend for backend in backends if backend.gave_out(handle)), None) or next(
            (backend for backend in backends if backend.has_sealed(call.request, call.origin.caller)), None
        )

    def _ended(self, call: Observer, outcome: str, reply: Message | None) -> None:
        assert isinstance(call, Routed)
        backend = call.backend
        if reply is not None and outcome == "error" and reply.code in CALLERS_MISTAKES:
            outcome = "caller_error"
        backend.ended(call, outcome, reply)
        if call.visitor is not None and reply is not None and call.request.method == "initialize":
            call.visitor.greeted(reply)
        spoken = backend.gate.route.spoken_with(call.origin)
        self.meter.count(backend.side, call.origin, spoken, outcome, time.perf_counter() - call.began)
        self.trial.ended(call, outcome, reply)


@lru_cache(maxsize=4096)
def _position(server: str, caller: str) -> float:
    """The same on every replica, and after every restart."""
    digest = hashlib.sha256(ascii((server, caller)).encode()).digest()
    return int.from_bytes(digest[:4]) / 2**32 * 100
