"""A legacy session that serves stateless requests, from any number of clients of one caller."""

import asyncio
from typing import TYPE_CHECKING

from erabridge.awaiting import serve_later
from erabridge.calls import Call, Question
from erabridge.route.notices import deliver_notice
from erabridge.route.placement import Placement
from erabridge.route.run import Run
from erabridge.route.server_questions import ServerQuestions
from erabridge.route.tasks import modern_face
from erabridge.route.tasks.legacy_source import LegacyTasks
from erabridge.route.tool_index import ToolIndex
from erabridge.route.url_questions import COMPLETE, UrlQuestions
from erabridge.upstream.connection import Connection
from erabridge.upstream.link import Outage
from erabridge_adapters.chain import Chain
from erabridge_adapters.change import Context
from erabridge_adapters.codec import Fields, Raw, dig, encode
from erabridge_adapters.era import headers, logs, opening, questions, subscriptions, tasks
from erabridge_adapters.era.tasks import Report
from erabridge_adapters.messages import METHOD_NOT_FOUND, Message, RpcError, request, success
from erabridge_adapters.methods import CARRIERS, QUESTIONS
from erabridge_adapters.revisions import MODERN, NEWEST_MODERN
from erabridge_adapters.tools import UNKNOWN_TOOL, Tool

if TYPE_CHECKING:
    from erabridge.route.pool import Pool


class SharedSession:
    def __init__(self, pool: "Pool", connection: Connection, hello: Fields) -> None:
        self.connection, self.hello = connection, hello
        self._pool, self.reroute = pool, pool.reroute
        self.capabilities = connection.greeting.get("capabilities")
        info = dig(connection.greeting, "serverInfo")
        context = Context(
            server_info=Raw(encode({"name": "", "version": "", **info})) if isinstance(info, dict) else None
        )
        self._chains = {revision: Chain(revision, connection.revision, context) for revision in MODERN.values()}
        self._tools = ToolIndex(context.tools, connection.request)
        self._questions = ServerQuestions(connection, self._withdrawn)
        self._url_questions = UrlQuestions(pool.limits.url_wait)
        self.placement = Placement(pool, connection, hello)
        self._tasks = LegacyTasks(connection, pool.limits.outage_wait)
        self._has_tasks = connection.revision.experimental_tasks and tasks.runs_tools_as_tasks(self.capabilities)
        self._log_level: str | None = None if dig(self.capabilities, "logging") is not None else logs.LEVELS[0]
        self._setting_level = asyncio.Lock()
        connection.attach(self)

    @property
    def is_busy(self) -> bool:
        waiting = self._tasks or self.placement.is_busy or self._url_questions
        return bool(waiting) or self._pool.listeners.depend_on(self)

    def serve(self, call: Call) -> None:
        request, origin = call.request, call.origin
        if request.method == "server/discover":
            chain = self._chains[origin.revision]
            greeting = chain.to_client(success(self.connection.greeting), Message("2.0", 0, "initialize"))
            discovery = opening.discovery_from(greeting.result or {})
            if self._has_tasks:
                discovery["capabilities"] = tasks.with_extension(discovery["capabilities"])
            return call.finish(chain.to_client(success(discovery), request))
        if request.method in tasks.MODERN_METHODS:
            if not self._has_tasks:
                raise RpcError(METHOD_NOT_FOUND, f"Method not found: {request.method}")
            tasks.require_extension(origin.envelope)
            raise tasks.unknown_task()  # The bridge's own ids never come this far, and the server's are refused.
        needs_tool = request.method == "tools/call" and (origin.headers is not None or self._has_tasks)
        tool = self._tools.look_up(request) if needs_tool else UNKNOWN_TOOL
        if tool is None or self.placement.ownerless or self._logs_too_little(origin.envelope.log_level):
            return serve_later(call, self._prepare(call, tool))
        return self._run(call, tool)

    def takes_over(self, call: Call, error: Message) -> bool:
        """Whether an error is the server's way of asking, and is now being dealt with."""
        if call.request.method not in CARRIERS or call.cancelled or not questions.url_questions_in(error):
            return False
        serve_later(call, self._url_questions.ask(call, error, self._chains[NEWEST_MODERN], self.serve))
        return True

    def follow_task(self, call: Call, created: Fields, chain: Chain) -> None:
        report = Report.read(created["task"])
        if tasks.has_extension(call.origin.envelope.capabilities) and not call.cancelled:
            source = self._tasks.begin(report, call.request, self._chains[NEWEST_MODERN])
            modern_face.present(self._pool.board, call, source, created.get("_meta"))
        else:
            self._tasks.begin(report, call.request, chain).wait_for(call)

    def close_when_unused(self) -> None:
        if self._tasks:
            self._tasks.on_idle = self.connection.close
        else:
            self.connection.close()

    def heard(self, message: Message, during: Call | None) -> None:
        method, task = message.method, self._tasks.owner_of(message, during)
        if message.id is not None:
            if (question := self._questions.admit(message, self._chains[NEWEST_MODERN])) is None:
                return
            if task is not None and method in QUESTIONS:
                task.take(question)
            elif tasks.related_id(message) is not None and not isinstance(during, Run):
                question.refuse("Nobody follows the task that this question belongs to")
            else:
                self.placement.place(question, during if isinstance(during, Run) else None)
        elif method == "notifications/cancelled":
            self._questions.cancelled(message)
        elif method == COMPLETE:
            self._url_questions.completed(message)
        elif method in subscriptions.FILTER_OF or method == subscriptions.RESOURCE_UPDATED:
            if method == "notifications/tools/list_changed":
                self._tools.changed()
            self._pool.listeners.publish(message)
        elif task is not None:
            if not logs.is_log(message) or logs.covers(task.log_level, message.param("level")):
                task.hear(message)
        elif method != tasks.LEGACY_NOTIFICATION:
            possible = self.placement.attribution.possible_speakers() if during is None else [during]
            candidates = (call.as_asked_now() for call in possible if isinstance(call, Run))
            deliver_notice(message, candidates, self._pool.one_client)

    def disconnected(self, reason: str) -> None:
        self._questions.drop_all()
        self.placement.attribution.turns.open_up()
        self._pool.forget(self)

    def _logs_too_little(self, level: str | None) -> bool:
        return level is not None and not logs.covers(self._log_level, level)

    async def _prepare(self, call: Call, tool: Tool | None) -> None:
        envelope = call.origin.envelope
        if tool is None:
            tool = await self._tools.fetch(call.request, {})
        async with self._setting_level:
            if self._logs_too_little(level := envelope.log_level):
                reply = await self.connection.request(request("logging/setLevel", {"level": level}))
                self._log_level = self._log_level if type(reply) is Outage else level
        if call.request.method in CARRIERS:
            await self.placement.ask_ownerless(call)
        self._run(call, tool)

    def _run(self, call: Call, tool: Tool) -> None:
        if tool.headers and call.origin.headers is not None:
            headers.check_param_headers(call.request, tool, call.origin.headers)
        as_task = self._has_tasks and tool.task_support is not None
        if as_task and tasks.has_extension(call.origin.envelope.capabilities):
            self._pool.board.check_room()
        elif tool.task_support == "optional":
            as_task = False
        run = Run(call, self, self._chains[call.origin.revision], as_task=as_task)
        if run.can_carry:
            self.connection.holds_state = True
        self.placement.begin(run)

    def _withdrawn(self, question: Question) -> None:
        self._tasks.withdraw(question)
        self.placement.withdraw(question)
