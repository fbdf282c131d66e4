"""What the operator wants for one server."""

from collections.abc import Sequence
from dataclasses import dataclass

from erabridge.options import Options


@dataclass(frozen=True)
class Next:
    options: Options
    steps: Sequence[float]
    """Percent of the traffic. A fixed share is one step."""
    hold: float
    shadow: Sequence[str]
    rolls_back: bool
    edition: str
    """Changes whenever the operator edits `next`, and only then."""


@dataclass(frozen=True)
class Plan:
    current: Options
    stateless: bool = False
    next: Next | None = None

    @property
    def versions(self) -> list[Options]:
        return [self.current, self.next.options] if self.next else [self.current]

    def caveat(self, tells_callers_apart: bool) -> str | None:
        splits = self.next is not None and any(0 < share < 100 for share in self.next.steps)
        if not splits or self.stateless or tells_callers_apart:
            return None
        return (
            "nothing to split among modern clients: without authentication they are one caller, who stays on current "
            "until 100%. Only legacy sessions are split. Set stateless = true if the server keeps nothing between calls"
        )
