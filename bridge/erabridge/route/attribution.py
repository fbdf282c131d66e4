"""Whose question is it? Over stdio a server's request names no call, and a wrong guess asks a bystander to approve it.

Every call that is running when a question comes is a candidate. A candidate drops out only by provably ending. The
question goes to the last one left.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Protocol

from erabridge import log
from erabridge.background import later, now
from erabridge.calls import Question
from erabridge.limits import Limits
from erabridge.route.habits import Habit, Habits
from erabridge.route.turns import TURN, Turns

_SUSPICION = 5.0
"""How long a question waits before it goes to a tool that has never asked, while a parked call could own it."""
_CANCEL_SHADOW = 30.0
_MOST_RANKED = 32
"""Of the oldest calls, and of the newest. To rank thousands for each question would take quadratic time."""


class Candidate(Protocol):
    tool: Hashable
    step: Hashable
    cancelled: bool
    can_carry: bool
    """Whether its method may be answered with questions."""

    @property
    def has_questions(self) -> bool: ...

    def take(self, question: Question) -> None: ...


@dataclass(eq=False)
class _Doubt:
    question: Question
    running: set[Candidate]
    parked: set[Candidate]
    is_suspicious: bool
    deadline: asyncio.TimerHandle | None = None


class Attribution:
    def __init__(
        self, habits: Habits, limits: Limits, outside: Callable[[Question], None], *, one_client: bool
    ) -> None:
        self._habits, self._limits, self._outside, self._one_client = habits, limits, outside, one_client
        self.turns = Turns(habits, self._must_wait)
        self.running: dict[Candidate, float] = {}
        """With the time at which each last went on."""
        self._unasked: dict[Candidate, None] = {}
        """The one client's running calls that have been given no question."""
        self.parked: set[Candidate] = set()
        self._may_stray: set[Candidate] = set()
        """The parked calls that are not known to wait quietly for their answer."""
        self._unsettled: set[Candidate] = set()
        self._shadow_ends = 0.0
        self._doubts: list[_Doubt] = []
        self._clock = asyncio.get_running_loop().time

    @property
    def expects_no_strays(self) -> bool:
        """Whether no call that is parked or has ended is likely to ask."""
        return not self._may_stray and now() >= self._shadow_ends

    def possible_speakers(self) -> Iterable[Candidate]:
        """The calls that a notification could stem from. None, if it could as well stem from one that was given up."""
        if self._one_client:
            return self.running or self.parked
        return () if now() < self._shadow_ends else chain(self.running, self.parked)

    def runs(self, call: Candidate) -> None:
        self.running[call] = self._clock()
        if self._one_client:
            self._unasked[call] = None
        if self.parked:
            self.parked.discard(call)
            self._may_stray.discard(call)

    def parks(self, call: Candidate, *, may_stray: bool) -> None:
        self.running.pop(call, None)
        self._unasked.pop(call, None)
        self.parked.add(call)
        if may_stray:
            self._may_stray.add(call)
        self.turns.leave(call)

    def unsettles(self, call: Candidate, seconds: float) -> None:
        """A call will soon end or park. Until then others that may ask had better not start."""
        if call in self.running:
            self._unsettled.add(call)
            later(seconds, self._stop_waiting_for, call)
        self.turns.leave(call)

    def ends(self, call: Candidate, *, provably: bool) -> None:
        self.running.pop(call, None)
        self._unasked.pop(call, None)
        if self.parked or self._unsettled:
            self.parked.discard(call)
            self._may_stray.discard(call)
            self._unsettled.discard(call)
        if not provably:
            self._shadow_ends = now() + _CANCEL_SHADOW
        elif self._doubts:
            for doubt in list(self._doubts):
                doubt.running.discard(call)
                doubt.parked.discard(call)
                self._settle(doubt)
        self.turns.leave(call)

    def place(self, question: Question) -> None:
        """Find the owner of a question that came on no call's stream."""
        if self._one_client:
            return self._give(question, self._likeliest())
        shadowed = bool(self.parked) or now() < self._shadow_ends
        doubt = _Doubt(question, set(self.running), set(self.parked), shadowed)
        self._doubts.append(doubt)
        self._settle(doubt)
        if doubt in self._doubts:
            doubt.deadline = later(self._limits.question_wait, self._give_up, doubt)
            if shadowed:
                later(min(_SUSPICION, self._limits.question_wait / 2), self._stop_suspecting, doubt)
        return None

    def forget(self, question: Question) -> None:
        for doubt in [doubt for doubt in self._doubts if doubt.question is question]:
            self._close(doubt)

    def _settle(self, doubt: _Doubt) -> None:
        candidates = doubt.running if any(call.can_carry for call in doubt.running) else doubt.parked
        if len(candidates) > 1:
            return
        owner = next(iter(candidates), None)
        if owner in doubt.running and doubt.is_suspicious and self._habits.get(owner.step) is Habit.QUIET:
            return
        self._close(doubt)
        self._give(doubt.question, owner)

    def _give(self, question: Question, owner: Candidate | None) -> None:
        if owner is None:
            return self._outside(question)
        is_late = now() - self.running.get(owner, now()) > TURN and not self._one_client
        self._habits.note(owner.step, Habit.STRICT if is_late else Habit.ASKS)
        return owner.take(question)

    def _likeliest(self) -> Candidate | None:
        def rank(call: Candidate) -> tuple[bool, ...]:
            habit = self._habits.get(call.tool)
            return habit is Habit.QUIET, habit is None, call.has_questions, call.step != call.tool

        def first_few(calls: Iterable[Candidate]) -> list[Candidate]:
            return list(islice((call for call in calls if call.can_carry and not call.cancelled), _MOST_RANKED))

        ends = (first_few(self._unasked), first_few(reversed(self._unasked))[::-1], first_few(reversed(self.running)))
        live = sorted(dict.fromkeys(chain(*ends)), key=self.running.__getitem__)
        if not live:
            return next(iter(self.parked), None)
        # The newest call is the likeliest. But of calls to one tool that came together, the first asks first.
        newest = min(reversed(live), key=rank)
        together = (
            call for call in live if call.step == newest.step and self.running[newest] - self.running[call] < TURN
        )
        owner = min(together, key=rank)
        self._unasked.pop(owner, None)
        return owner

    def _stop_suspecting(self, doubt: _Doubt) -> None:
        doubt.is_suspicious = False
        if doubt in self._doubts:
            self._settle(doubt)

    def _give_up(self, doubt: _Doubt) -> None:
        self._close(doubt)
        for call in doubt.running:
            if call.can_carry:
                self._habits.note(call.step, Habit.STRICT)
        words = (
            "erabridge cannot tell which of several running calls this question belongs to, so it asked nobody: "
            f"{self._limits.describe('question_wait')}. Try again, or use --sharing call."
        )
        log.warning(words, method=doubt.question.request.method)
        doubt.question.refuse(words)

    def _close(self, doubt: _Doubt) -> None:
        self._doubts.remove(doubt)
        if doubt.deadline is not None:
            doubt.deadline.cancel()
        self.turns.look_again()

    def _stop_waiting_for(self, call: Candidate) -> None:
        self._unsettled.discard(call)
        self.turns.look_again()

    def _must_wait(self, step: Hashable) -> bool:
        """Whether a call that may ask would only make for a question that nobody can place."""
        if self._unsettled:
            return True
        habit = self._habits.get(step)
        if habit is None:
            return any(call.step == step for doubt in self._doubts for call in doubt.running)
        beside = {self._habits.get(call.step) for call in self.running if call.can_carry}
        return bool(self._doubts) or Habit.STRICT in beside or (habit is Habit.STRICT and Habit.ASKS in beside)
