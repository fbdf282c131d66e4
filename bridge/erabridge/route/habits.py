"""What a legacy server's tools have been seen to do. A *step* is a tool, and how many rounds it has behind it."""

from collections.abc import Hashable
from enum import Enum, auto

_MOST_HABITS = 10_000
_LONE_STREAK = 16


class Habit(Enum):
    QUIET = auto()
    """Seen to finish without asking, and never to ask."""
    ASKS = auto()
    STRICT = auto()
    """Asks too late for a turn to help, so it runs beside no other call that is known to ask."""


class Habits(dict[Hashable, Habit]):
    def __init__(self) -> None:
        self._lone_streaks: dict[Hashable, int] = {}

    def note(self, step: Hashable, habit: Habit) -> None:
        known = self.get(step)
        if (len(self) < _MOST_HABITS) if known is None else (habit.value > known.value):
            self[step] = habit

    def note_round(self, step: Hashable, questions: int) -> None:
        """How many questions a step has asked together. With none, its call has ended."""
        if questions != 1:
            self._lone_streaks.pop(step, None)
        elif step in self._lone_streaks or len(self._lone_streaks) < _MOST_HABITS:
            self._lone_streaks[step] = self._lone_streaks.get(step, 0) + 1
        if not questions:
            self.note(step, Habit.QUIET)

    def asks_alone(self, step: Hashable) -> bool:
        """Whether a step has asked just one question so many times running that none need be waited for."""
        return self._lone_streaks.get(step, 0) >= _LONE_STREAK
