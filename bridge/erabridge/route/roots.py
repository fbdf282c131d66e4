"""Roots, which many servers ask for once and then keep. A session serves only clients with its roots."""

import asyncio
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from erabridge.background import Shared, now, within
from erabridge.calls import Call, Question
from erabridge_adapters.codec import Fields, canonical
from erabridge_adapters.messages import Message, success

if TYPE_CHECKING:
    from erabridge.route.run import Run

LIST_ROOTS = "roots/list"

_OPENING = 2.0
"""A question this soon after `initialized` may have nothing to do with the call that is running."""
_MARGIN = 0.5
_SETTLING = 0.05
"""Servers take new roots in after their reply has come, so a call that follows at once would miss them."""


class RootsHabit:
    """How one server treats roots."""

    def __init__(self, try_idle_session: Callable[[Fields, float], asyncio.Task[None]] | None) -> None:
        self.keeps = False
        """Whether it has asked outside any call."""
        self.delay = 0.0
        self.tools: set[Hashable] = set()
        """The tools that have asked. They may not ask again."""
        self.may_be_shared = False
        """Whether a tool that never asks could meet another client's roots: they differ, or the server caches them."""
        self._first_key: str | None = None
        self.trial: asyncio.Task[None] | None = None
        self._try_idle_session = try_idle_session

    def matter_to(self, tool: Hashable) -> bool:
        return self.keeps or self.may_be_shared or tool in self.tools

    def bound(self, key: str) -> None:
        self._first_key = self._first_key or key
        self.may_be_shared |= key != self._first_key

    def asked_during_a_call(self, hello: Fields, session_age: float) -> None:
        """A running call proves nothing. A session that is asked while it runs no call does."""
        if session_age < _OPENING and not self.keeps and self.trial is None and self._try_idle_session:
            self.trial = self._try_idle_session(hello, session_age + _MARGIN)


class SessionRoots:
    """What one session has been told."""

    def __init__(self, habit: RootsHabit, hello: Fields) -> None:
        self._habit, self._hello = habit, hello
        self._opened_at = now()
        self.answer: Fields | None = None
        self._key: str | None = None
        self._is_spoiled = False
        self.unanswered: list[Question] = []
        self.callers: WeakKeyDictionary[Call, bool] = WeakKeyDictionary()
        """The calls whose client is known to have these roots, and whether the server has asked in each."""
        self.was_asked = asyncio.Event()
        self._settling: Shared[None] = Shared()
        self._is_settled = False

    def suits(self, roots: Fields) -> bool:
        return not self._is_spoiled and self._key in (None, _key_of(roots))

    def heard(self, question: Question, *, during_a_call: bool) -> bool:
        """Whether the question is dealt with. If not, it needs an owner."""
        age = now() - self._opened_at
        if not self.was_asked.is_set():
            self._habit.delay = max(self._habit.delay, min(age, _OPENING))
        self.was_asked.set()
        if not during_a_call:
            self._habit.keeps = True
        if self.answer is not None and self._habit.keeps:
            question.respond(success(self.answer))
        elif not during_a_call:
            self.unanswered.append(question)
        else:
            self._habit.asked_during_a_call(self._hello, age)
            return False
        return True

    def answers_for(self, run: "Run", question: Question) -> bool:
        """Answer for a call whose client has given its roots beforehand."""
        if question.request.method == LIST_ROOTS and self.answer is not None and run.parent in self.callers:
            question.respond(success(self.answer))
            self.callers[run.parent] = True
        return not question.is_open

    def went_without_asking(self, run: "Run") -> None:
        if self.callers and self.callers.get(run.parent) is False and run.tool in self._habit.tools:
            self._habit.may_be_shared = True

    def answered(self, run: "Run", question: Question, reply: Message) -> None:
        if question.request.method == LIST_ROOTS and reply.result is not None:
            self._habit.tools.add(run.tool)
            self._is_spoiled |= not self.suits(reply.result)
            self.bind(reply.result)

    def outlived(self, question: Question) -> None:
        self._habit.keeps |= question.request.method == LIST_ROOTS

    def gave_up(self, question: Question) -> None:
        """The server will go on without roots, and may never ask again."""
        if question in self.unanswered:
            self.unanswered.remove(question)
            self._is_spoiled = True

    def bind(self, roots: Fields) -> None:
        self.answer, self._key = roots, _key_of(roots)
        self._habit.bound(self._key)

    async def settle(self) -> None:
        """Wait until a server that keeps roots has asked for them, and has had them."""
        if not self._is_settled and self._habit.keeps:
            await self._settling.get(self._settle)

    async def _settle(self) -> None:
        assert self.answer is not None
        await within(self._opened_at + self._habit.delay + 2 * _MARGIN - now(), self.was_asked.wait())
        while self.unanswered:
            self.unanswered.pop().respond(success(self.answer))
        await asyncio.sleep(_SETTLING)
        self._is_settled = True


def _key_of(roots: Fields) -> str:
    return canonical(roots.get("roots"))
