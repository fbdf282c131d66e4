"""Finds an earlier bridge's unfinished tasks at the server again."""

from functools import partial

from erabridge.calls import Call, Serve
from erabridge.route.carried import newest_origin
from erabridge.route.server_questions import ServerQuestions
from erabridge.route.tasks.legacy_source import LegacyTasks
from erabridge.route.tasks.modern_face import follow
from erabridge.route.tasks.modern_source import ModernTask
from erabridge.route.tasks.promotion import send_as
from erabridge.route.tasks.task import Task
from erabridge.upstream.connection import Connection
from erabridge.upstream.server import Server
from erabridge_adapters.chain import Chain
from erabridge_adapters.codec import Fields, canonical, dig, fields
from erabridge_adapters.era.tasks import Report
from erabridge_adapters.messages import Message
from erabridge_adapters.revisions import NEWEST_MODERN


class Recovery:
    def __init__(self, server: Server, serve_modern: Serve) -> None:
        self._server, self._serve_modern = server, serve_modern
        self._sessions: dict[str, _ResumedSession] = {}

    def resume(self, task: Task, address: Fields) -> bool:
        if not address:
            return False
        state, wait = task.state, self._server.limits.outage_wait
        report = Report(dig(address, "id"), None, state.message, None, state.ttl_ms, state.poll_interval_ms)
        if dig(address, "era") == "modern":
            envelope = fields(address["envelope"]) or {}
            task.origin, task.questions = newest_origin(task.origin.caller, envelope), {}
            task.attach(source := ModernTask(partial(send_as, task, self._serve_modern), report, envelope, wait))
            follow(task, source)
            return True
        key = canonical([task.origin.caller.name, address["session"]])
        if key not in self._sessions or self._sessions[key].connection.ending is not None:
            if (connection := self._server.dialer.resume(dig(address, "session"), task.origin.caller)) is None:
                return False
            self._sessions[key] = _ResumedSession(connection, wait)
        self._sessions[key].resume(task, report, address)
        return True


class _ResumedSession:
    """A session that an earlier bridge opened. It serves nothing but that bridge's tasks."""

    is_busy = True

    def __init__(self, connection: Connection, outage_wait: float) -> None:
        self.connection = connection
        self._chain = Chain(NEWEST_MODERN, connection.revision)
        self._tasks = LegacyTasks(connection, outage_wait)
        self._tasks.on_idle = connection.close
        self._questions = ServerQuestions(connection, self._tasks.withdraw)
        connection.attach(self)

    def resume(self, task: Task, report: Report, address: Fields) -> None:
        source = self._tasks.begin(report, task.request, self._chain)
        source.audience = task
        source.resume(dig(address, "blocked"))
        for asked in task.asked.values():
            if question := self._questions.admit(asked, self._chain):
                source.take(question)
        task.attach(source)
        follow(task, source)

    def heard(self, message: Message, during: Call | None) -> None:
        owner = self._tasks.owner_of(message, during)
        if message.method == "notifications/cancelled":
            self._questions.cancelled(message)
        elif owner is None:
            return  # It may be for a task that another bridge has taken over.
        elif message.id is None:
            owner.hear(message)
        elif question := self._questions.admit(message, self._chain):
            owner.take(question)

    def disconnected(self, reason: str) -> None:
        self._questions.drop_all()
