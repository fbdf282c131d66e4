"""Keeps few the calls that could own a question, by having those that may ask start one at a time."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from typing import Protocol

from erabridge.background import later
from erabridge.route.habits import Habit, Habits

TURN = 1.0


class Taker(Protocol):
    step: Hashable
    cancelled: bool


class Turns:
    def __init__(self, habits: Habits, must_wait: Callable[[Hashable], bool]) -> None:
        self._habits, self._must_wait = habits, must_wait
        self.holder: Taker | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._queues: dict[Hashable, deque[tuple[Taker, Callable[[], None]]]] = {}
        self._is_open = False

    def __bool__(self) -> bool:
        return bool(self._queues)

    def enter(self, taker: Taker, go: Callable[[], None]) -> None:
        if self._is_open or (self.holder is None and self._habits.get(taker.step) is Habit.QUIET):
            go()
        else:
            self._queues.setdefault(taker.step, deque()).append((taker, go))
            self._advance()

    def leave(self, taker: Taker) -> None:
        """A call has asked, ended or used up its time."""
        if taker is self.holder:
            assert self._timer is not None
            self._timer.cancel()
            self.holder = None
            # Tools go round, so that many calls to one slow tool hold up no other.
            for step in [step for step in self._queues if step == taker.step]:
                self._queues[step] = self._queues.pop(step)
        self.look_again()

    def look_again(self) -> None:
        if self._queues and self.holder is None:
            asyncio.get_running_loop().call_soon(self._advance)

    def open_up(self) -> None:
        """The session has ended. Let everybody find that out."""
        self._is_open, self.holder = True, None
        self.look_again()

    def _advance(self) -> None:
        if self.holder is not None:
            return
        for step in [step for step in self._queues if self._is_open or self._habits.get(step) is Habit.QUIET]:
            for taker, go in self._queues.pop(step, ()):
                if not taker.cancelled:
                    go()
        for step, queue in list(self._queues.items()):
            while queue and queue[0][0].cancelled:
                queue.popleft()
            entry = queue.popleft() if queue and not self._must_wait(step) else None
            if not queue:
                del self._queues[step]
            if entry is not None:
                self.holder, go = entry
                self._timer = later(TURN, self.leave, self.holder)
                go()
                return
