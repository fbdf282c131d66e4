"""How far one `next` has come."""

from collections.abc import Callable

from erabridge import log
from erabridge.background import now
from erabridge.fleet.judge import Judge
from erabridge.fleet.ledger import FORMAT, Ledger, Record
from erabridge.fleet.plan import Next

RUNNING, PAUSED, ROLLED_BACK = "running", "paused", "rolled back"
WAITING = "waiting for the store"
ORDERS = {"resume": RUNNING, "pause": PAUSED, "rollback": ROLLED_BACK}


class Progress:
    def __init__(self, plan: Next, on_change: Callable[[], object]) -> None:
        self.plan, self._on_change = plan, on_change
        self.state, self.reason, self.step = RUNNING, "", 0
        self.share = plan.steps[0]
        self._judge, self._since = Judge(), now()
        self._unsaved: dict[str, str] = {}
        self._is_lost = False

    @property
    def waits_for(self) -> str | None:
        """What keeps a running rollout from its next step."""
        if (remaining := self._since + self.plan.hold - now()) > 0:
            return f"holding for {remaining:.0f} s more"
        return self._judge.reason_to_wait() if self.share else None

    @property
    def has_more_steps(self) -> bool:
        return self.state == RUNNING and self.step < len(self.plan.steps) - 1

    def count(self, is_next: bool, outcome: str, position: float) -> None:
        reason = self._judge.count(is_next, outcome, position)
        if reason is not None and self.plan.rolls_back and self.state != ROLLED_BACK:
            self._decide({"state": ROLLED_BACK, "reason": reason})

    def steer(self, order: str) -> None:
        if not (order == "pause" and self.state == ROLLED_BACK):  # A pause must not bring the traffic back.
            self._decide({"state": ORDERS[order], "reason": "" if order == "resume" else "by the operator"})

    def wait_for_record(self) -> None:
        """It may have been rolled back, so it gets no traffic until that is known."""
        self.state, self.share = WAITING, 0
        self._on_change()

    def advance_if_due(self) -> None:
        if self.has_more_steps and self.waits_for is None:
            self._decide({"step": str(self.step + 1)})

    def adopt(self, record: Record) -> None:
        """Take in what was recorded, by an earlier bridge or by another replica."""
        if self.state == WAITING:
            record = {"state": RUNNING, **record}
        elif (self.state != RUNNING and "state" not in record) or (self.step and "step" not in record):
            self._is_lost = True
        if record.get("format", FORMAT) != FORMAT:
            record = {"state": ROLLED_BACK, "reason": "its record is from a newer release"}
        self._apply({**record, **self._unsaved})

    async def save(self, ledger: Ledger) -> None:
        if changes := dict(self._unsaved):
            await ledger.update(self.plan.edition, {"format": FORMAT, **changes})
            self._unsaved = {key: value for key, value in self._unsaved.items() if changes.get(key) != value}
        if self._is_lost:
            whole = {"format": FORMAT, "state": self.state, "reason": self.reason, "step": str(self.step)}
            await ledger.restore(self.plan.edition, whole)
            self._is_lost = False

    def _decide(self, changes: Record) -> None:
        self._unsaved |= changes
        self._apply(changes)

    def _apply(self, record: Record) -> None:
        state, self.reason = record.get("state", self.state), record.get("reason", self.reason)
        step = min(max(self.step, int(record.get("step", 0))), len(self.plan.steps) - 1)
        if (state, step) == (self.state, self.step):
            return
        self.state, self.step, self._since = state, step, now()
        self.share = 0 if state == ROLLED_BACK else self.plan.steps[step]
        self._judge.begin_step()
        details = {"server": self.plan.options.name, "share": self.share} | (
            {"reason": self.reason} if self.reason else {}
        )
        (log.error if state == ROLLED_BACK else log.info)(f"rollout {state}", **details)
        self._on_change()
