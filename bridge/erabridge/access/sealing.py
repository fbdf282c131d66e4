"""Seals a server's own `requestState` and task ids. It sees only the bridge, so it cannot tell whose they are."""

import time
from collections.abc import Callable
from typing import Any

from erabridge.access.recent import Recent
from erabridge.access.screen import Filter
from erabridge.calls import Caller, Origin
from erabridge.handles import Sealer
from erabridge.limits import Limits
from erabridge.route.parking import unusable_state
from erabridge_adapters.codec import Fields, dig, edit, items, load, string
from erabridge_adapters.era import questions, subscriptions, tasks
from erabridge_adapters.era.tasks import TASK_IDS
from erabridge_adapters.messages import Message, success
from erabridge_adapters.methods import CARRIERS

_MOST_REMEMBERED = 100_000
_TELLING_KEYS = frozenset({"requestState", "inputRequests", "taskId", "task", "tasks"})


def handle_in(request: Message) -> str | None:
    """What ties a request to an earlier one. Under any other method, it would lead new work to an old policy."""
    if not (params := request.params):
        return None
    if request.method in CARRIERS:
        return string(params["requestState"]) if "requestState" in params else None
    if request.method.startswith("tasks/"):
        return string(params.get("taskId"))
    if request.method == subscriptions.LISTEN:
        return string(next(iter(items(request.param("notifications", TASK_IDS)) or ()), None))
    return None


class Sealing(Filter):
    def __init__(
        self, server: str, sealer: Sealer, limits: Limits, is_the_bridges: Callable[[Any, Caller], object]
    ) -> None:
        self._server, self._sealer, self._limits, self._is_the_bridges = server, sealer, limits, is_the_bridges
        self._made = Recent[tuple[str, str], None](_MOST_REMEMBERED)
        """Whose each task is. A legacy server may list those of all its sessions."""

    def owns(self, request: Message, caller: Caller) -> bool:
        """Whether a request carries a handle that was sealed for this server."""
        return self._open_state(request, caller) is not None or self.open_id(handle_in(request), caller) is not None

    def request(self, request: Message, origin: Origin) -> Message:
        params, method = request.params, request.method
        if not params:
            return request
        if method in CARRIERS:
            if "requestState" not in params or request.param("requestState") is None:
                return request
            sealed = self._open_state(request, origin.caller)
            if sealed is None or sealed[1] < time.time():
                raise unusable_state()
            rest = {key: value for key, value in params.items() if key != "requestState"}
            return Message(
                "2.0", request.id, method, rest if sealed[0] is None else {**rest, "requestState": sealed[0]}
            )
        if method.startswith("tasks/") and method != "tasks/list":
            if (id := self.open_id(request.param("taskId"), origin.caller)) is None:
                if origin.client is None:
                    tasks.require_extension(origin.envelope)
                raise tasks.unknown_task()
            return request.with_params({"taskId": id})
        if method == subscriptions.LISTEN and TASK_IDS in (wanted := subscriptions.filter_of(request)):
            opened = [self.open_id(id, origin.caller) for id in subscriptions.names_in(wanted, TASK_IDS)]
            return request.with_params({"notifications": {**wanted, TASK_IDS: [id for id in opened if id is not None]}})
        return request

    def reply(self, reply: Message, request: Message, origin: Origin) -> Message:
        if reply.result is None or (request.method != "tasks/result" and _TELLING_KEYS.isdisjoint(reply.result)):
            return reply
        result, caller, method = dict(reply.result), origin.caller, request.method
        if method in CARRIERS and (kind := load(result.get("resultType"))) == "input_required":
            content = [load(result.get("requestState")), time.time() + self._limits.answer_wait]
            result["requestState"] = self._sealer.seal(content, *self._binding(request, caller))
        elif method in CARRIERS and kind == "task":
            self._seal_task(result, caller)
        elif method in CARRIERS and origin.client is not None and (id := dig(result, "task", "taskId")):
            self._made[caller.name, str(id)] = None
            edit(result, "task", lambda task: self._seal_task(task, caller))
        elif method == "tasks/list":
            result["tasks"] = [
                task for task in items(result.get("tasks")) or () if self._is_own(dig(task, "taskId"), caller)
            ]
            edit(result, "tasks", lambda task: self._seal_task(task, caller))
        elif method == "tasks/result":
            return tasks.related(reply, request.param("taskId"))
        elif method.startswith("tasks/") and "taskId" in result:
            result["taskId"] = request.param("taskId")
        return success(result)

    def news(self, message: Message, origin: Origin) -> Message:
        caller = origin.caller
        if message.method in (tasks.LEGACY_NOTIFICATION, tasks.MODERN_NOTIFICATION):
            return message.with_params({"taskId": self._seal_id(message.param("taskId"), caller)})
        if message.method == subscriptions.ACKNOWLEDGED and (ids := items(message.param("notifications", TASK_IDS))):
            granted = {**message.param("notifications"), TASK_IDS: [self._seal_id(id, caller) for id in ids]}
            return message.with_params({"notifications": granted})
        id = tasks.related_id(message)
        return message if id is None else tasks.related(message, self._seal_id(id, caller))

    def _binding(self, request: Message, caller: Caller) -> tuple[str, ...]:
        return "server's state", self._server, caller.name, questions.fingerprint(request)

    def _open_state(self, request: Message, caller: Caller) -> Any:
        state = request.param("requestState")
        return None if state is None else self._sealer.open(state, *self._binding(request, caller))

    def _seal_id(self, id: Any, caller: Caller) -> str:
        return self._sealer.seal(id, "server's task", self._server, caller.name)

    def open_id(self, id: Any, caller: Caller) -> Any:
        return self._sealer.open(id, "server's task", self._server, caller.name)

    def _seal_task(self, task: Fields, caller: Caller) -> None:
        task["taskId"] = self._seal_id(load(task.get("taskId")), caller)

    def _is_own(self, id: Any, caller: Caller) -> bool:
        return (caller.name, str(id)) in self._made or bool(self._is_the_bridges(id, caller))
