"""Gathers the evidence on a server's `next`: how calls end on each side, which hang, and what their copies say."""

from erabridge.access.globs import Globs
from erabridge.background import later
from erabridge.fleet.backend import Backend, Routed
from erabridge.fleet.blame import Blame
from erabridge.fleet.followers import Listener
from erabridge.fleet.progress import ROLLED_BACK, Progress
from erabridge.fleet.shadow import Shadow
from erabridge.fleet.stalls import Stalls
from erabridge_adapters.messages import Message
from erabridge_adapters.methods import CARRIERS


class Trial:
    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.shadow, self.stalls = Shadow(), Stalls()
        self._next: Backend | None = None
        self._blame, self._shadowed = Blame(), Globs(())

    def follow(self, next: Backend | None, progress: Progress | None) -> None:
        if next not in (None, self._next):
            self.shadow, self._blame = Shadow(), Blame()
        self._next, self.progress = next, progress
        self._shadowed = Globs(progress.plan.shadow if progress else ())

    def ended(self, call: Routed, outcome: str, reply: Message | None) -> None:
        self.stalls.ended(call, outcome)
        backend, request = call.backend, call.request
        if self.progress is None or self._next is None or backend.side == "retired":
            return
        # Pings and polls that succeed would only water the failures down.
        if (request.method in CARRIERS or outcome == "error") and not call.is_judged:
            if outcome == "ok":
                self._blame.succeeded(call)
            elif outcome == "error" and reply is not None:
                outcome = self._blame.outcome_of(call, reply, backend)
            self.progress.count(backend is self._next, outcome, call.position)
        if reply is not None and self._is_shadowed(call) and self.progress.state != ROLLED_BACK:
            self.shadow.compare(call, reply, self._next)

    def turned_away(self, listener: Listener, backend: Backend, error: Message) -> None:
        if self.progress is not None and backend.side != "retired":
            outcome = self._blame.outcome_of(listener.call, error, backend)
            # Later, since a verdict moves the listeners, and this one may be in the middle of a move.
            later(0, self.progress.count, backend is self._next, outcome, listener.position)

    def count_stalls(self) -> None:
        if self._next is not None and self.progress is not None:
            for call, outcome in self.stalls.find(self._next):
                self.progress.count(call.backend is self._next, outcome, call.position)

    def _is_shadowed(self, call: Routed) -> bool:
        if not self._shadowed or call.request.method != "tools/call" or call.backend.side != "current":
            return False
        name = call.request.param("name")
        return not (call.handle or call.has_asked) and isinstance(name, str) and self._shadowed.match(name)
