"""Whose fault an error reply is. Many servers give the code of an internal error for a caller's mistake too."""

from collections import Counter, deque
from collections.abc import Hashable

from erabridge.calls import ANYONE, Call
from erabridge.fleet.backend import Backend, Routed
from erabridge.upstream.link import Outage
from erabridge_adapters.codec import encode
from erabridge_adapters.messages import Message

_WINDOW = 40
_MOST_PROVEN = 10_000


class Blame:
    def __init__(self) -> None:
        self._callers: deque[Hashable] = deque(maxlen=_WINDOW)
        """Who met the last doubtful errors of `next`."""
        self._proven: dict[int, bool] = {}
        """The requests that have succeeded, and whether only on the current side."""

    def succeeded(self, call: Routed) -> None:
        key = _digest(call)
        self._proven[key] = call.backend.side == "current" and self._proven.get(key, True)
        if len(self._proven) > _MOST_PROVEN:
            self._proven.clear()

    def outcome_of(self, call: Call, error: Message, backend: Backend) -> str:
        """What the judge is to count."""
        if type(error) is Outage or not backend.gate.route.server.was_reached:
            return "error"
        if backend.side != "next" or _leaves_no_room(call.request) or self._is_proven(call):
            return "own_error"
        if (origin := call.origin).caller is ANYONE and origin.client is None:
            return "own_error"  # Anonymous modern clients may be everybody.
        self._callers.append(caller := id(origin.client) if origin.caller is ANYONE else origin.caller.name)
        [(loudest, _)] = Counter(self._callers).most_common(1)
        return "caller_error" if caller == loudest else "own_error"

    def _is_proven(self, call: Call) -> bool:
        """The answer to a question may be the mistake, even in a request that is sound."""
        return (
            isinstance(call, Routed) and not (call.has_asked or call.handle) and self._proven.get(_digest(call), False)
        )


def _leaves_no_room(request: Message) -> bool:
    """For a mistake."""
    return request.method.endswith("/list") and request.param("cursor") is None


def _digest(call: Call) -> int:
    params = call.request.params or {}
    asked = encode([params.get(key) for key in ("name", "uri", "arguments")])
    return hash((call.origin.caller.name, call.request.method, asked))
