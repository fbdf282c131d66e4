"""Where each question of a shared session goes: to a running call, to the next call, or back as refused."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from erabridge import log
from erabridge.awaiting import ask_client
from erabridge.background import later
from erabridge.calls import Call, Question
from erabridge.route.attribution import Attribution
from erabridge.route.roots import LIST_ROOTS, SessionRoots
from erabridge.upstream.connection import Connection
from erabridge_adapters.codec import Fields
from erabridge_adapters.era import questions
from erabridge_adapters.messages import METHOD_NOT_FOUND
from erabridge_adapters.methods import QUESTIONS

if TYPE_CHECKING:
    from erabridge.route.pool import Pool
    from erabridge.route.run import Run

_PATIENCE_OF_A_LIST = 2.0
"""How long a request that cannot carry questions may seem stuck behind one, before the question is refused."""


class Placement:
    def __init__(self, pool: "Pool", connection: Connection, hello: Fields) -> None:
        self._connection, self._capabilities, self.one_client = connection, hello["capabilities"], pool.one_client
        self.habits = pool.habits
        self.attribution = Attribution(pool.habits, pool.limits, self._outside, one_client=pool.one_client)
        self.roots = SessionRoots(pool.roots, hello)
        self.owners: dict[Question, Run] = {}
        self.ownerless: list[Question] = []
        """These wait for the next call that can carry them."""
        self._can_be_asked = not pool.one_client and bool(
            {"elicitation", "sampling", "roots"} & self._capabilities.keys()
        )
        self._takes_turns = self._can_be_asked and not connection.link.has_streams

    @property
    def is_busy(self) -> bool:
        return bool(self.owners or self.attribution.turns)

    def begin(self, run: "Run") -> None:
        self.in_turn(run, run.start)
        if self.ownerless or self.roots.unanswered:
            self._unblock_lists()

    def in_turn(self, run: "Run", go: Callable[[], None]) -> None:
        if self._takes_turns and run.can_carry:
            self.attribution.turns.enter(run, go)
        else:
            go()

    def place(self, question: Question, owner: "Run | None" = None) -> None:
        """`owner` is the call on whose stream the question came."""
        method, running = question.request.method, self.attribution.running
        if method not in QUESTIONS:
            return question.refuse(f"A modern client cannot be sent {method}", METHOD_NOT_FOUND)
        refusal = questions.refusal(question.request, self._capabilities)
        if owner is not None and not owner.can_carry:
            return self._outside(question)
        during_a_call = bool(self.attribution.parked) or any(call.can_carry for call in running)
        if method == LIST_ROOTS and refusal is None and self.roots.heard(question, during_a_call=during_a_call):
            return self._unblock_lists()
        if owner is not None:
            owner.asks_on_its_stream = True
            return owner.take(question)
        if refusal and len(running) > 1 and not self._takes_turns and not self.one_client:
            return question.respond(refusal)
        self._takes_turns = self._can_be_asked  # An HTTP server, too, may ask outside the call's stream.
        return self.attribution.place(question)

    def withdraw(self, question: Question) -> None:
        self.attribution.forget(question)
        self.roots.gave_up(question)
        if question in self.ownerless:
            self.ownerless.remove(question)
        if owner := self.owners.get(question):
            owner.let_go(question)

    async def ask_ownerless(self, call: Call) -> None:
        capabilities = call.origin.envelope.capabilities
        taken = [question for question in self.ownerless if not questions.undeclared(question.request, capabilities)]
        self.ownerless = [question for question in self.ownerless if question not in taken]
        try:
            replies = await ask_client(call, [question.request for question in taken]) if taken else []
            for question, reply in zip(taken, replies, strict=True):
                question.respond(reply)
        finally:
            self.ownerless += [question for question in taken if question.is_open]

    def _outside(self, question: Question) -> None:
        """No call owns this question."""
        method = question.request.method
        if refusal := questions.refusal(question.request, self._capabilities):
            question.respond(refusal)
        elif method == LIST_ROOTS:
            self.roots.heard(question, during_a_call=False)
        elif self.one_client or not self._connection.holds_state:
            self.ownerless.append(question)
        else:
            # It may stem from a call that has ended, and the next call's client would be a bystander.
            log.warning("refused a question that came outside any call", method=method)
            question.refuse("A modern client can be asked only during one of its calls")
        self._unblock_lists()

    def _unblock_lists(self) -> None:
        def refuse_if_stuck(calls: list[object]) -> None:
            if any(call in self.attribution.running for call in calls):
                for question in [*self.ownerless, *self.roots.unanswered]:
                    question.refuse("A modern client can be asked only during a tool call, a prompt or a read")
                    self.withdraw(question)

        if lists := [call for call in self.attribution.running if not call.can_carry]:
            later(_PATIENCE_OF_A_LIST, refuse_if_stuck, lists)
