"""`--task-after`: a call that is still running after a while becomes a task."""

import asyncio
from collections.abc import Sequence
from functools import partial

from erabridge.awaiting import exchange, serve_later
from erabridge.background import later
from erabridge.calls import Call, Question, Relay, Serve
from erabridge.limits import Limits
from erabridge.route.rounds import final_reply, is_interim
from erabridge.route.tasks.board import Board
from erabridge.route.tasks.modern_face import announce
from erabridge.route.tasks.task import Task
from erabridge_adapters.chain import Chain
from erabridge_adapters.era import tasks
from erabridge_adapters.messages import METHOD_NOT_FOUND, Message, RpcError, success


class Promotable(Relay):
    def __init__(self, parent: Call, after: float, board: Board, onward: Serve, limits: Limits) -> None:
        super().__init__(parent, parent.request)
        self._after, self._board, self._onward, self._limits = after, board, onward, limits
        self._asked: list[Question] = []
        self._timer = later(after, self._promote)

    def ask(self, questions: Sequence[Question]) -> None:
        self._asked = [*(question for question in self._asked if question.is_open), *questions]
        super().ask(questions)

    def finish(self, reply: Message) -> None:
        self._timer.cancel()
        if not isinstance(task := self.parent, Task):
            return super().finish(reply)
        own, tasks_own = self.origin.revision, task.origin.revision
        original = Chain(own, tasks_own).to_server(self.request)
        if not is_interim(reply := Chain(tasks_own, own).to_client(reply, original)):
            return super().finish(reply)
        send = partial(send_as, task, self._onward)
        return serve_later(task, final_reply(send, original, reply, task, self._limits))

    def cancel(self, reason: str | None = None) -> None:
        self._timer.cancel()
        super().cancel(reason)

    def _promote(self) -> None:
        try:
            self._board.check_room()
        except RpcError:
            return
        # A parked call has no request that could be answered with a task, and its retry may not take one.
        if any(question.is_open for question in self._asked) or not _takes_tasks_now(self.parent):
            self._timer = later(max(self._after, 0.05), self._promote)
            return
        call = self.parent
        self.parent = self._board.create(call, "modern")
        self.parent.handler = self
        serve_later(call, announce(self._board, self.parent))


class OffersTasks(Relay):
    """Makes a server without the extension look like one that has it."""

    def finish(self, reply: Message) -> None:
        if self.request.method != "server/discover":
            reply = tasks.unknown_task().reply if reply.code == METHOD_NOT_FOUND else reply
        elif reply.result is not None:
            reply = success({**reply.result, "capabilities": tasks.with_extension(reply.result.get("capabilities"))})
        super().finish(reply)


def _takes_tasks_now(call: Call) -> bool:
    while isinstance(call, Relay):
        call = call.parent
    return tasks.has_extension(call.origin.envelope.capabilities)


def send_as(task: Task, serve: Serve, request: Message, audience: Call | None) -> asyncio.Future[Message]:
    """A request in the name of the client whose task it is."""
    origin = task.origin
    return exchange(serve, request.with_params({"_meta": origin.envelope.introduction}), origin, audience)
