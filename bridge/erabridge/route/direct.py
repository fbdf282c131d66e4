"""A legacy client with a legacy server's session to itself."""

from erabridge.awaiting import serve_later
from erabridge.background import now
from erabridge.calls import Call, Relay
from erabridge.limits import Limits
from erabridge.route.seat import Seat
from erabridge.route.server_questions import ServerQuestions
from erabridge.route.tasks.legacy_source import LegacyTasks
from erabridge.route.tool_index import ToolIndex
from erabridge.upstream.connection import Connection
from erabridge_adapters.chain import Chain
from erabridge_adapters.era import questions, tasks
from erabridge_adapters.era.logs import is_log
from erabridge_adapters.era.tasks import Report
from erabridge_adapters.messages import Message, success


class DirectSession:
    def __init__(self, seat: Seat, connection: Connection, limits: Limits) -> None:
        self.seat, self.connection = seat, connection
        self.chain = Chain(seat.origin.revision, connection.revision)
        self._questions = ServerQuestions(connection, seat.client.withdraw)
        self.tasks = LegacyTasks(connection, limits.outage_wait)
        """Those that the bridge waits for, since the client's revision has none."""
        self._waits_for_tasks = (
            not self.chain.client.experimental_tasks
            and connection.revision.experimental_tasks
            and tasks.runs_tools_as_tasks(connection.greeting.get("capabilities"))
        )
        self._tools = ToolIndex(self.chain.context.tools, connection.request)
        self.has_tasks_until = 0.0
        connection.progress.are_kept = True
        connection.attach(self)

    @property
    def is_busy(self) -> bool:
        return bool(self._questions or self.tasks) or now() < self.has_tasks_until or self.seat.client.is_listening

    def serve(self, call: Call) -> None:
        if call.request.method == "initialize":
            result = {**self.connection.greeting, "protocolVersion": self.chain.client.name}
            return call.finish(self.chain.to_client(success(result), call.request))
        self.connection.holds_state = True
        if call.request.method != "tools/call" or not self._waits_for_tasks:
            return self.connection.start(_Forward(call, self))
        if (tool := self._tools.look_up(call.request)) is None:
            return serve_later(call, self._call_once_listed(call))
        return self.connection.start(_Forward(call, self, as_task=tool.task_support == "required"))

    async def _call_once_listed(self, call: Call) -> None:
        tool = await self._tools.fetch(call.request, {})
        self.connection.start(_Forward(call, self, as_task=tool.task_support == "required"))

    def notify(self, notification: Message) -> None:
        self.connection.send(self.chain.to_server(notification))

    def close(self) -> None:
        self.connection.close()

    def heard(self, message: Message, during: Call | None) -> None:
        if message.method == "notifications/cancelled":
            return self._questions.cancelled(message)
        if message.method == "notifications/tools/list_changed":
            self._tools.changed()
        if self._waits_for_tasks:
            if (task := self.tasks.owner_of(message, during)) is not None:
                during = task.audience
            if message.method == tasks.LEGACY_NOTIFICATION:
                return None if task is None else task.hear(message)
        if during is not None and during.cancelled and message.method == "notifications/progress":
            return None
        if during is None and (message.id is not None or is_log(message)):
            # Every stream leads to the same client. A running call's is sure to be read, and in order with its result.
            during = self.connection.newest_call
        audience = self.seat.client if during is None or during.cancelled else during
        if message.id is None:
            audience.emit(self.chain.to_client(message))
        elif question := self._questions.admit(message, self.chain):
            capabilities = self.seat.client.hello.get("capabilities")
            if self.chain.client is not self.chain.server and (no := questions.refusal(question.request, capabilities)):
                question.respond(no)
            else:
                audience.ask([question])
        return None

    def disconnected(self, reason: str) -> None:
        self._questions.drop_all()
        self.seat.vacate(self)


class _Forward(Relay):
    def __init__(self, parent: Call, session: DirectSession, *, as_task: bool = False) -> None:
        request = session.chain.to_server(parent.request)
        super().__init__(parent, request.with_params({"task": {}}) if as_task else request)
        self._session, self._as_task = session, as_task

    def finish(self, reply: Message) -> None:
        self.handler = None
        session = self._session
        if reply.result is not None and "task" in reply.result and "task" in (self.request.params or ()):
            report = Report.read(reply.result["task"])
            if self._as_task:
                return session.tasks.begin(report, self.parent.request, session.chain).wait_for(self.parent)
            life = float("inf") if report.ttl_ms is None else report.ttl_ms / 1000
            session.has_tasks_until = max(session.has_tasks_until, now() + life)
        return self.parent.finish(session.chain.to_client(reply, self.parent.request))

    def bounce(self, reply: Message) -> None:
        self._session.seat.vacate(self._session)
        self.parent.resend(self._session.seat.serve, reply)
