"""The bridge's tasks, as a client of the extension sees them."""

import asyncio
from typing import Any

from erabridge.awaiting import serve_later
from erabridge.background import within
from erabridge.calls import Call, Relay, Serve
from erabridge.route import carried
from erabridge.route.tasks.board import Board
from erabridge.route.tasks.source import Source
from erabridge.route.tasks.task import Task
from erabridge_adapters.codec import Fields
from erabridge_adapters.era import subscriptions, tasks
from erabridge_adapters.era.tasks import TASK_IDS
from erabridge_adapters.messages import INTERNAL_ERROR, Message, RpcError, notification, success

SERVER_WAIT = 2.0
"""How long a poll waits for the server's news, before it gives the last that is known."""


async def announce(board: Board, task: Task) -> Message:
    """The reply that tells a client of a new task."""
    try:
        await board.saved(task)
    except asyncio.CancelledError:
        task.cancel("The client left before it learned of the task")
        raise
    return success(task.state.modern_seed())


def present(board: Board, call: Call, source: Source, meta: Any = None) -> None:
    """Answer a call with the task that the server has made of it."""
    task = board.create(call, "modern")
    task.attach(source)
    follow(task, source)

    async def seed() -> Message:
        reply = await announce(board, task)
        return reply if meta is None else success({**(reply.result or {}), "_meta": meta})

    serve_later(call, seed())


def follow(task: Task, source: Source) -> None:
    async def until_it_ends() -> None:
        await task.follow(source)

    serve_later(task, until_it_ends())


def require_here(task: Task) -> None:
    if task.is_elsewhere:
        raise RpcError(INTERNAL_ERROR, "Another running bridge follows this task, and only that one can steer it")


async def serve(board: Board, call: Call) -> Message:
    request = call.request
    task = await board.find(request.param("taskId"), call.origin.caller)
    view: Fields = {}
    if request.method == "tasks/get":
        await within(SERVER_WAIT, task.refresh())
        view = carried.for_client_of(call, task.state.modern(task.asked))
    elif request.method == "tasks/update":
        require_here(task)
        for key, answer in carried.answers_of(call, task.asked).items():
            task.answer(key, success(answer))
        if task.source is not None:
            await task.source.answers_delivered()
    elif task.state.outcome is None:
        require_here(task)
        if task.source is None:
            task.cancel("The client cancelled the task")
        else:
            await within(SERVER_WAIT, asyncio.shield(task.source.ask_to_cancel()))
    await board.saved(task)
    return success({"resultType": "complete", **view})


async def listen(board: Board, call: Call, onward: Serve) -> None:
    """Take the bridge's own tasks out of a listen request, and report on them here."""
    wanted = subscriptions.filter_of(call.request)
    ids, watched, others = subscriptions.names_in(wanted, TASK_IDS), [], []
    for id in ids:
        if board.key_of(id, call.origin.caller) is None:
            others.append(id)
        else:
            try:
                watched.append(await board.find(id, call.origin.caller))
            except RpcError:
                continue
    rest = {key: value for key, value in wanted.items() if key != TASK_IDS} | ({TASK_IDS: others} if others else {})
    here = [task for task in watched if not task.is_elsewhere]
    _Listen(call, call.request.with_params({"notifications": rest}), here).hand_to(onward)


class _Listen(Relay):
    def __init__(self, parent: Call, request: Message, watched: list[Task]) -> None:
        super().__init__(parent, request)
        self._watched = watched

    def emit(self, notification: Message) -> None:
        if notification.method != subscriptions.ACKNOWLEDGED or not self._watched:
            return super().emit(notification)
        granted = notification.param("notifications") or {}
        granted[TASK_IDS] = [*granted.get(TASK_IDS, ()), *(task.state.id for task in self._watched)]
        super().emit(notification.with_params({"notifications": granted}))
        for task in self._watched:
            task.watchers.add(self._report)
            if task.state.outcome is not None or task.questions:
                self._report(task)  # It changed before the client could listen.
        return None

    def finish(self, reply: Message) -> None:
        self._stop_watching()
        super().finish(reply)

    def cancel(self, reason: str | None = None) -> None:
        self._stop_watching()
        super().cancel(reason)

    def _report(self, task: Task) -> None:
        news = notification(tasks.MODERN_NOTIFICATION, carried.for_client_of(self, task.state.modern(task.asked)))
        self.parent.emit(subscriptions.tagged(news, self.request))

    def _stop_watching(self) -> None:
        for task in self._watched:
            task.watchers.discard(self._report)
