"""A modern server's task, followed by polling."""

import asyncio
from collections.abc import Callable
from functools import partial

from erabridge.background import spawn
from erabridge.calls import Call, Question
from erabridge.route.tasks.source import Source, is_final
from erabridge_adapters.codec import Fields
from erabridge_adapters.era import questions, tasks
from erabridge_adapters.era.tasks import Outcome, Report
from erabridge_adapters.messages import Message, RpcError, request

Send = Callable[[Message, Call | None], asyncio.Future[Message]]
"""Sends a request in a client's name, with an audience for what it causes."""


class ModernTask(Source):
    def __init__(self, send: Send, report: Report, envelope: Fields, outage_wait: float) -> None:
        super().__init__(report, outage_wait)
        self._send, self._envelope = send, envelope
        self._asked: dict[str, Question] = {}
        self._updates: set[asyncio.Task[None]] = set()

    async def follow(self, audience: Call) -> Outcome:
        self.audience = audience
        try:
            if self.report.status != "working":
                await self.refresh()
            await self._poll_until(self._outcome.done)
            return self._outcome.result()
        finally:
            self._keep_only(set())
            if not self._is_detached and self.report.status not in tasks.ENDED:
                self._request("tasks/cancel")

    async def ask_to_cancel(self) -> None:
        await self._request("tasks/cancel")
        await self.refresh()

    async def answers_delivered(self) -> None:
        if self._updates:
            await asyncio.wait(self._updates)

    def address(self) -> Fields | None:
        return {"era": "modern", "id": self.report.id, "envelope": self._envelope}

    def _request(self, method: str, **params: object) -> asyncio.Future[Message]:
        return self._send(request(method, {"taskId": self.report.id, **params}), None)

    async def _poll(self) -> None:
        reply = await self._request("tasks/get")
        if reply.result is None:
            self._unreachable(reply.complaint, for_good=is_final(reply))
            return
        try:
            self._note(Report.read({**reply.result, "taskId": self.report.id}))
            if outcome := tasks.modern_outcome(reply.result):
                self._conclude(outcome)
            else:
                self._ask(questions.questions_in(reply.result))
        except RpcError as error:
            self._conclude(Outcome(error.reply))

    def _ask(self, asked: dict[str, Message]) -> None:
        if self.audience is not None and not self._outcome.done():
            self._keep_only(set(asked))
            new = {key: Question(asked[key], partial(self._answered, key)) for key in asked if key not in self._asked}
            self._asked |= new
            if new:
                self.audience.ask(list(new.values()))

    def _keep_only(self, keys: set[str]) -> None:
        for key, question in self._asked.items():
            if question.is_open and key not in keys and self.audience is not None:
                question.drop()
                self.audience.withdraw(question)

    def _answered(self, key: str, answer: Message) -> None:
        if answer.result is None:
            self._conclude(Outcome(questions.unanswered(self._asked[key].request, answer).reply))
        else:
            self._updates.add(update := spawn(self._update(key, answer.result)))
            update.add_done_callback(self._updates.discard)

    async def _update(self, key: str, answer: Fields) -> None:
        if (await self._request("tasks/update", inputResponses={key: answer})).error is not None:
            del self._asked[key]  # If the server still wants it, the next poll asks again.
