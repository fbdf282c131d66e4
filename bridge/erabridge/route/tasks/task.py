"""The bridge's record of one task. It stands in for the client of the call that it began as."""

import asyncio
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from erabridge.calls import Call, Origin, Question
from erabridge.route.tasks.source import Source
from erabridge_adapters import codec
from erabridge_adapters.chain import Chain
from erabridge_adapters.codec import Fields, dig, fields
from erabridge_adapters.era import questions, tasks
from erabridge_adapters.era.tasks import Outcome, State
from erabridge_adapters.messages import Message, request
from erabridge_adapters.revisions import MODERN, Era

FORMAT = 1
DEFAULT_TTL_MS = 3_600_000

_DEFAULT_POLL_INTERVAL_MS = 1000
_KEPT_AFTER_A_LATE_END_MS = 60_000
_ORPHANS_KEPT_FOR = 86_400


def _timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Task(Call):
    def __init__(self, key: str, id: str, call: Message, origin: Origin, face: Era) -> None:
        # The name is all that its result's translation needs, and the arguments may be large or private.
        super().__init__(request(call.method, {"name": call.param("name")}), origin)
        self.key, self.face = key, face
        self.born = time.time()
        self.state = State(id, _timestamp(), _timestamp(), DEFAULT_TTL_MS, _DEFAULT_POLL_INTERVAL_MS)
        self.source: Source | None = None
        self.questions: dict[str, Question] = {}
        self.watchers: set[Callable[[Task], object]] = set()
        self.on_unseen_change: Callable[[Task], object] | None = None
        """Called for a change that must be stored though no client would notice it."""
        self.on_emit: Callable[[Message], object] | None = None
        self.least_pause: Callable[[], float] = float
        self.readers = 0
        """How many clients are blocked on its result."""
        self.is_elsewhere = False
        """Whether another running bridge follows it."""
        self._asked = 0
        self._settled = asyncio.Event()

    @property
    def asked(self) -> dict[str, Message]:
        return {key: question.request for key, question in self.questions.items()}

    @property
    def expires_at(self) -> float | None:
        if self.state.ttl_ms is None:
            return None
        # While nobody follows it, the server may lengthen its life.
        return self.born + self.state.ttl_ms / 1000 + (_ORPHANS_KEPT_FOR if self.state.outcome is None else 0)

    @property
    def is_abandoned(self) -> bool:
        """Each poll lengthens the life of a task that has no source."""
        return not self.readers and self._age_ms() > (self.state.ttl_ms or DEFAULT_TTL_MS)

    async def settled(self) -> None:
        """Wait until the server has answered the call in some way."""
        await self._settled.wait()

    def attach(self, source: Source) -> None:
        self.source, source.on_report = source, self._reported
        source.least_pause = lambda: 0 if self.readers else self.least_pause()
        self._reported()
        self._settled.set()

    async def follow(self, source: Source) -> Outcome:
        if self.source is not source:
            self.attach(source)
        self.conclude(outcome := await source.follow(self))
        return outcome

    async def refresh(self) -> None:
        if self.state.outcome is not None:
            return
        if self.source is not None:
            await self.source.refresh()
            await asyncio.sleep(0)  # Lets an end that it has just found reach this record.
        elif self.state.ttl_ms is not None and self._age_ms() > self.state.ttl_ms / 2:
            self.state.ttl_ms = 2 * self._age_ms() + DEFAULT_TTL_MS
            self._changed()

    def emit(self, notification: Message) -> None:
        if self.on_emit is not None and self.state.outcome is None:
            self.on_emit(notification)

    def ask(self, asked: Sequence[Question]) -> None:
        for question in asked:
            if self.state.outcome is not None:
                question.refuse("The task has ended")
            elif refusal := questions.refusal(question.request, self.origin.envelope.capabilities):
                question.respond(refusal)
            else:
                # A question that was open before a restart keeps its key.
                known = (
                    key
                    for key, old in self.questions.items()
                    if not old.is_open and old.request.id == question.request.id
                )
                self._asked += 1
                self.questions[next(known, f"q{self._asked}")] = question
        self._changed()

    def answer(self, key: str, reply: Message) -> None:
        if question := self.questions.pop(key, None):
            question.respond(reply)
            self._changed()

    def withdraw(self, question: Question) -> None:
        self.questions = {key: other for key, other in self.questions.items() if other is not question}
        self._changed()

    def finish(self, reply: Message) -> None:
        self.conclude(Outcome(reply))

    def cancel(self, reason: str | None = None) -> None:
        handler = self.handler
        self.conclude(tasks.CANCELLED)
        self.handler = handler
        super().cancel(reason)

    def conclude(self, outcome: Outcome) -> None:
        """The first outcome stands."""
        if self.state.outcome is not None:
            return
        self.state.outcome, self.handler = outcome, None
        if self.source is None or self.source.report.status not in tasks.ENDED:
            self.state.message = None
        if self.state.ttl_ms is not None:
            linger = self.state.ttl_ms if self.source is None else min(self.state.ttl_ms, _KEPT_AFTER_A_LATE_END_MS)
            self.state.ttl_ms = max(self.state.ttl_ms, self._age_ms() + linger)
        self.questions = {}
        self._changed()

    def record(self) -> bytes:
        state, outcome = self.state, self.state.outcome
        record = {
            "format": FORMAT,
            "revision": self.origin.revision.name,
            "face": self.face,
            "call": self.request,
            "born": self.born,
            "state": {key: value for key, value in vars(state).items() if key != "outcome"},
            "outcome": outcome and {"reply": outcome.reply.with_id(0), "cancelled": outcome.cancelled},
            "questions": self.asked,
            "asked": self._asked,
            "capabilities": self.origin.envelope.capabilities,
            "address": self.source.address() if self.source is not None and outcome is None else None,
        }
        return codec.encode(record)

    @classmethod
    def restore(cls, key: str, record: Fields, origin: Origin) -> "Task":
        state = dig(record, "state")
        task = cls(key, state["id"], _message(record["call"]), origin, dig(record, "face"))
        task.born, task.state, task._asked = dig(record, "born"), State(**state), dig(record, "asked")
        since_then = Chain(origin.revision, dig(record, "revision") or min(MODERN))
        if outcome := fields(record["outcome"]):
            reply = since_then.to_client(_message(outcome["reply"]), task.request)
            task.state.outcome = Outcome(reply, dig(outcome, "cancelled"))
        for name, asked in (fields(record["questions"]) or {}).items():
            task.questions[name] = Question(since_then.to_client(_message(asked)), lambda reply: None)
            task.questions[name].drop()
        return task

    def _age_ms(self) -> int:
        return round((time.time() - self.born) * 1000)

    def _reported(self) -> None:
        assert self.source is not None
        report, state = self.source.report, self.state
        if state.outcome is not None:
            return
        news = (report.message, report.ttl_ms, report.poll_interval_ms or state.poll_interval_ms)
        if news != (state.message, state.ttl_ms, state.poll_interval_ms):
            state.message, state.ttl_ms, state.poll_interval_ms = news
            self._changed()
        elif self.on_unseen_change is not None:
            self.on_unseen_change(self)

    def _changed(self) -> None:
        self.state.updated_at = _timestamp()
        self._settled.set()
        for watcher in list(self.watchers):
            watcher(self)


def _message(stored: Any) -> Message:
    members = fields(stored) or {}
    params, result, error = (fields(members.get(key)) for key in ("params", "result", "error"))
    return Message("2.0", dig(members, "id"), dig(members, "method") or "", params, result, error)
