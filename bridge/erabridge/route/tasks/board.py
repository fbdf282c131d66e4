"""One server's tasks: in memory while they run, and in the store until they expire."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any

from erabridge.background import later, spawn
from erabridge.calls import Call, Caller
from erabridge.handles import Sealer
from erabridge.limits import Limits
from erabridge.route.carried import newest_origin
from erabridge.route.tasks.task import FORMAT, Task
from erabridge.state.store import Row, Store, StoreError
from erabridge_adapters.codec import Fields, Raw, dig, fields
from erabridge_adapters.era import keys, tasks
from erabridge_adapters.messages import INTERNAL_ERROR, RpcError
from erabridge_adapters.revisions import Era

_PURPOSE = "task"
_MOST_IDLE_POLLS_A_SECOND = 200

Resume = Callable[[Task, Fields], bool]
"""Follows a restored task at the given address, and says whether it can."""


class Board:
    def __init__(self, server: str, sealer: Sealer, store: Callable[[], Store], limits: Limits, resume: Resume) -> None:
        self._server, self._sealer, self._store, self._limits, self._resume = server, sealer, store, limits, resume
        self._held: dict[str, Task] = {}
        self._keys: dict[tuple[str, str], str] = {}
        """By caller and id, for the tasks that are held."""
        self._unsaved: set[Task] = set()
        self._saving: dict[Task, asyncio.Task[None]] = {}
        self._unanswered: dict[Task, asyncio.TimerHandle] = {}
        self._restoring = asyncio.Lock()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, key: str) -> bool:
        return key in self._held

    def check_room(self) -> None:
        if len(self._held) >= self._limits.tasks:
            raise self._limits.reached("tasks")

    def create(self, call: Call, face: Era) -> Task:
        key = f"{time.time_ns():020}-{secrets.token_hex(8)}"
        id = self._sealer.seal(key, _PURPOSE, self._server, call.origin.caller.name)
        origin = newest_origin(call.origin.caller, call.origin.envelope.meta)
        self._hold(task := Task(key, id, call.request, origin, face))
        self._save(task)
        return task

    def _least_pause(self) -> float:
        """Keeps the polls that nobody waits for from growing with the number of tasks."""
        return len(self._held) / _MOST_IDLE_POLLS_A_SECOND

    def key_of(self, id: Any, caller: Caller) -> str | None:
        """None unless the id is one of this board's, made for this caller."""
        if not isinstance(id, str):
            return None
        key: str | None = self._keys.get((caller.name, id)) or self._sealer.open(
            id, _PURPOSE, self._server, caller.name
        )
        return key

    async def find(self, id: Any, caller: Caller) -> Task:
        caller.require_vouching()
        if (key := self.key_of(id, caller)) is None:
            raise tasks.unknown_task()
        return await self.by_key(key, caller)

    async def page(self, caller: Caller, after: str, size: int) -> list[str]:
        """The keys of a caller's tasks, oldest first."""
        caller.require_vouching()
        held = [key for key, task in self._held.items() if key > after and task.origin.caller.name == caller.name]
        with contextlib.suppress(StoreError):
            held += [row.key for row in await self._store().page(self._server, caller.name, after, size)]
        return sorted(set(held))[:size]

    async def by_key(self, key: str, caller: Caller) -> Task:
        if task := self._held.get(key):
            return task
        async with self._restoring:
            return self._held.get(key) or await self._restore(key, caller)

    async def saved(self, task: Task) -> None:
        """What a client has been told must survive the bridge."""
        if saving := self._saving.get(task):
            await asyncio.shield(saving)

    async def close(self) -> None:
        running = [task for task in self._held.values() if task.state.outcome is None]
        for task in running:
            if task.source is not None and task.source.address() is not None:
                task.source.detach()
            else:
                handler = task.handler
                task.conclude(tasks.failed("The bridge was stopped, and the task could not go on without it"))
                task.handler = handler
        if self._saving:
            await asyncio.wait(self._saving.values())
        self._is_closed = True
        for task in running:
            task.watchers.clear()
            if task.handler is not None:
                task.handler.cancel("The bridge is shutting down")
        await asyncio.sleep(0)  # Lets the sources tell their links which sessions to leave open.

    async def _restore(self, key: str, caller: Caller) -> Task:
        try:
            store = self._store()
            if (row := await store.get(self._server, key)) is None:
                raise tasks.unknown_task()
            is_ours_now = bool(row.owner) and await store.take_over(row)
        except StoreError as error:
            raise RpcError(INTERNAL_ERROR, str(error)) from None
        try:
            record = fields(Raw(row.record)) or {}
            if dig(record, "format") != FORMAT:
                raise ValueError
            task = Task.restore(key, record, newest_origin(caller, {keys.CAPABILITIES: record["capabilities"]}))
        except (ValueError, KeyError, TypeError):
            raise RpcError(
                INTERNAL_ERROR, "The task's record in the store is damaged, or from a newer release"
            ) from None
        if is_ours_now:
            self._hold(task)
            if not self._resume(task, fields(record["address"]) or {}):
                task.conclude(tasks.failed("The bridge was restarted, and the task could not go on without it"))
        task.is_elsewhere = task.state.outcome is None and not is_ours_now
        return task

    def _hold(self, task: Task) -> None:
        self._held[task.key] = task
        self._keys[task.origin.caller.name, task.state.id] = task.key
        task.watchers |= {self._save, self._time_questions}
        task.on_unseen_change, task.least_pause = self._save, self._least_pause

    def _time_questions(self, task: Task) -> None:
        """A server ends its own task when that expires. Nobody else would end one that only the bridge knows."""
        if not task.questions or task.source is not None:
            if timer := self._unanswered.pop(task, None):
                timer.cancel()
        elif task not in self._unanswered:
            self._unanswered[task] = later(self._limits.answer_wait, self._end_if_abandoned, task)

    def _end_if_abandoned(self, task: Task) -> None:
        del self._unanswered[task]
        if task.is_abandoned:
            task.cancel(f"The task has expired, and the client did not answer: {self._limits.describe('answer_wait')}")
        self._time_questions(task)

    def _release(self, task: Task) -> None:
        if self._held.pop(task.key, None):
            del self._keys[task.origin.caller.name, task.state.id]

    def _save(self, task: Task) -> None:
        if not self._is_closed:
            self._unsaved.add(task)
            if task not in self._saving:
                self._saving[task] = spawn(self._write(task))

    async def _write(self, task: Task) -> None:
        try:
            while task in self._unsaved:
                self._unsaved.remove(task)
                store = self._store()
                owner = store.instance if task.state.outcome is None else ""
                await store.put(
                    Row(self._server, task.key, task.origin.caller.name, owner, task.expires_at, task.record())
                )
            if task.state.outcome is not None:
                self._release(task)
        except StoreError:  # The store has logged why.
            self._unsaved.discard(task)
            if task.state.outcome is not None and task.expires_at is not None:
                later(task.expires_at - time.time(), self._release, task)
        finally:
            del self._saving[task]
