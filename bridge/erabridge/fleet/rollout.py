"""Gives each of a server's requests to one of its backends."""

import asyncio
import hashlib
import random
import time
from collections import deque
from functools import lru_cache

from erabridge.access.gate import Gate
from erabridge.access.globs import Globs
from erabridge.background import later, spawn
from erabridge.calls import ANYONE, Call, Caller, LegacyClient, Observer, Origin
from erabridge.fleet.backend import Backend, Routed, handle_in
from erabridge.fleet.followers import Listener, Visitor
from erabridge.fleet.meter import LegacyUse, Meter
from erabridge.fleet.plan import Plan
from erabridge.fleet.progress import ROLLED_BACK, Progress
from erabridge.fleet.shadow import Shadow
from erabridge.fleet.stalls import Stalls
from erabridge.host import Host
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
        self.options = plan.current
        self.meter, self.shadow = Meter(), Shadow()
        self.current: Backend | None = None
        self.next: Backend | None = None
        self.retired: list[Backend] = []
        self.former: deque[Backend] = deque(maxlen=_MOST_FORMER)
        """Closed here, but another replica may still serve what they gave out."""
        self.progress: Progress | None = None
        self.listeners: set[Listener] = set()
        self._visitors: dict[LegacyClient, tuple[Visitor, LegacyUse]] = {}
        self._shadowed, self._stalls = Globs(()), Stalls()

    @property
    def backends(self) -> list[Backend]:
        return [backend for backend in (self.current, self.next, *self.retired) if backend is not None]

    @property
    def gates(self) -> list[Gate]:
        return [backend.gate for backend in self.backends]

    def prepare(self, plan: Plan) -> list[Backend]:
        """The backends for a plan, of which those that run already are kept. Raises StartError, and changes nothing."""
        spare, chosen = self.backends, list[Backend]()
        for options in (plan.current, *([plan.next.options] if plan.next else [])):
            same = (backend for backend in spare if backend.gate.options == options and backend not in chosen)
            chosen.append(next(same, None) or Backend(options, self._host, self.meter))
        return chosen

    def apply(self, plan: Plan, backends: list[Backend], progress: Progress | None) -> None:
        """With no backends the server is removed."""
        self.retired = [backend for backend in self.backends if backend not in backends]
        if backends[1:] not in ([], [self.next]):
            self.shadow = Shadow()
        self.current, self.next, *_ = *backends, None, None
        for side, backend in (
            *zip(("current", "next"), backends, strict=False),
            *(("retired", b) for b in self.retired),
        ):
            backend.side = side
        self.plan, self.options, self.progress = plan, plan.current, progress
        self._shadowed = Globs(plan.next.shadow if plan.next else ())
        self.settle()

    def settle(self) -> None:
        """Move the sessions and the listeners whose side has changed."""
        if self.current is None:
            return
        for visitor, _ in self._visitors.values():
            if (home := self.at(visitor.position)) is not visitor.home:
                visitor.move(home)
            elif visitor.lacks_orders:
                visitor.place_orders(home)
        for listener in list(self.listeners):
            owner = self._owner(listener.call, handle_in(listener.call.request))
            if (home := owner or self.at(listener.position)) is not listener.home:
                listener.move(home)

    def at(self, position: float) -> Backend:
        if self.next is not None and self.progress is not None and position < self.progress.share:
            return self.next
        if self.current is None:
            raise RpcError(INVALID_REQUEST, "This server was removed from the bridge")
        return self.current

    def position_of(self, caller: Caller) -> float:
        return _LAST if caller is ANYONE else _position(self.options.name, caller.name)

    def serve(self, call: Call) -> None:
        request, origin, visitor = call.request, call.origin, None
        if origin.client is None:
            position = self.position_of(origin.caller)
        else:
            visitor, use = self._visitors.get(origin.client) or self._admit(origin.client, origin)
            position, use.last_seen = visitor.position, time.time()
            use.requests += 1
            call = StandingOrder(call, visitor.orders) if request.method in STANDING_ORDERS else call
        handle = handle_in(request)
        owner = handle and self._owner(call, handle)
        if request.method == LISTEN and visitor is None:
            home = owner or self.at(position)
            self.listeners.add(listener := Listener(call, position, self.listeners.discard, self._turned_away))
            return listener.move(home)
        is_compared = self.next is not None and request.method in CARRIERS
        if is_compared and self.plan.stateless:
            position = random.random() * 100
        backend = owner or self.at(position)
        if visitor is not None and backend is not visitor.home:
            visitor.visit(backend)
        routed = Routed(call, self._ended)
        routed.backend, routed.position, routed.handle, routed.visitor = backend, position, handle, visitor
        backend.running += 1
        if is_compared:
            self._stalls.began(routed)
        return routed.hand_to(backend.gate.serve)

    def notify(self, notification: Message, origin: Origin) -> None:
        visitor = origin.client and self._visitors.get(origin.client)
        self.at(visitor[0].position if visitor else self.position_of(origin.caller)).gate.notify(notification, origin)

    def tidy(self) -> None:
        for backend in self.backends:
            backend.forget_expired()
        if self.next is not None and self.progress is not None:
            for call, outcome in self._stalls.find(self.next):
                self.progress.count(call.backend is self.next, outcome, call.position)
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

    def _has_strays(self) -> bool:
        """Whether some could not follow, since their new side was down."""
        return any(listener.home is None for listener in self.listeners) or any(
            visitor.lacks_orders for visitor, _ in self._visitors.values()
        )

    def _turned_away(self, backend: Backend, position: float) -> None:
        if self.progress is not None and backend.side != "retired":
            # Later, since a verdict moves the listeners, and this one may be in the middle of a move.
            later(0, self.progress.count, backend is self.next, "error", position)

    def _admit(self, client: LegacyClient, origin: Origin) -> tuple[Visitor, LegacyUse]:
        visitor = Visitor(origin, None if origin.caller is ANYONE else self.position_of(origin.caller))
        visitor.move(self.at(visitor.position))
        self._visitors[client] = visitor, self.meter.use_by(origin)
        client.farewells.append(lambda: self._visitors.pop(client))
        return self._visitors[client]

    def _owner(self, call: Call, handle: str | None) -> Backend | None:
        if handle is None:
            return None
        backends, caller = self.backends, call.origin.caller
        return next((backend for backend in backends if backend.gave_out(handle)), None) or next(
            (each for each in backends if each.gate.sealing and each.gate.sealing.owns(call.request, caller)), None
        )

    def _ended(self, call: Observer, outcome: str, reply: Message | None) -> None:
        assert isinstance(call, Routed)
        backend, method = call.backend, call.request.method
        backend.running -= 1
        if reply is not None:
            if outcome == "error" and reply.code in CALLERS_MISTAKES:
                outcome = "caller_error"
            backend.is_failing = outcome == "error"
            if call.handle or outcome in ("input_required", "task"):
                backend.note_handles(call.request, call.handle, reply, outcome)
            if method == "initialize" and call.visitor is not None:
                call.visitor.greeted(reply)
        backend.outcomes[outcome] += 1
        self._stalls.ended(call, outcome)
        spoken = backend.gate.route.spoken_with(call.origin)
        self.meter.count(backend.side, call.origin, spoken, outcome, time.perf_counter() - call.began)
        if self.progress is None or self.next is None or backend.side == "retired":
            return
        # Pings and polls that succeed would only water the failures down.
        if (method in CARRIERS or outcome == "error") and not call.is_judged:
            self.progress.count(backend is self.next, outcome, call.position)
        is_first_run = method == "tools/call" and backend is self.current and not call.handle and not call.has_asked
        if is_first_run and self._shadowed and reply is not None and self.progress.state != ROLLED_BACK:
            name = call.request.param("name")
            if isinstance(name, str) and self._shadowed.match(name):
                self.shadow.compare(call, reply, self.next)


@lru_cache(maxsize=4096)
def _position(server: str, caller: str) -> float:
    """The same on every replica, and after every restart."""
    digest = hashlib.sha256(ascii((server, caller)).encode()).digest()
    return int.from_bytes(digest[:4]) / 2**32 * 100
