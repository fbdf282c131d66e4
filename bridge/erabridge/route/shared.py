"""A legacy session that serves stateless requests, from any number of clients of one caller."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from erabridge import log
from erabridge.background import later
from erabridge.calls import Call, Question, ask_client, serve_later
from erabridge.route.attribution import Attribution
from erabridge.route.notices import deliver_notice
from erabridge.route.roots import LIST_ROOTS, SessionRoots
from erabridge.route.run import Run
from erabridge.route.server_questions import ServerQuestions
from erabridge.route.tasks import modern_face
from erabridge.route.tasks.legacy_source import LegacyTasks
from erabridge.route.tool_index import ToolIndex
from erabridge.route.url_questions import COMPLETE, UrlQuestions
from erabridge.upstream.connection import Connection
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

_PATIENCE_OF_A_LIST = 2.0
"""How long a request that cannot carry questions may seem stuck behind one, before the question is refused."""


class SharedSession:
    def __init__(self, pool: "Pool", connection: Connection, hello: Fields) -> None:
        self.connection, self.hello = connection, hello
        self._pool, self.reroute, self.habits = pool, pool.reroute, pool.habits
        self.capabilities = connection.greeting.get("capabilities")
        info = dig(connection.greeting, "serverInfo")
        context = Context(
            server_info=Raw(encode({"name": "", "version": "", **info})) if isinstance(info, dict) else None
        )
        self._chains = {revision: Chain(revision, connection.revision, context) for revision in MODERN.values()}
        self._tools = ToolIndex(context.tools, connection.request)
        self._questions = ServerQuestions(connection, self._withdrawn)
        self._url_questions = UrlQuestions(pool.limits.url_wait)
        self.attribution = Attribution(pool.habits, pool.limits, self._outside, one_client=pool.one_client)
        self.roots = SessionRoots(pool.roots, hello)
        self._tasks = LegacyTasks(connection, pool.limits.outage_wait)
        self._has_tasks = connection.revision.experimental_tasks and tasks.runs_tools_as_tasks(self.capabilities)
        self.owners: dict[Question, Run] = {}
        self._ownerless: list[Question] = []
        self._can_be_asked = not pool.one_client and bool(
            {"elicitation", "sampling", "roots"} & hello["capabilities"].keys()
        )
        self._takes_turns = self._can_be_asked and not connection.link.has_streams
        self._log_level: str | None = None if dig(self.capabilities, "logging") is not None else logs.LEVELS[0]
        connection.attach(self)

    @property
    def is_busy(self) -> bool:
        waiting = self._tasks or self.owners or self.attribution.turns or self._url_questions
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
        if tool is None or self._ownerless or self._logs_too_little(origin.envelope.log_level):
            return serve_later(call, self._prepare(call, tool))
        return self._run(call, tool)

    def in_turn(self, run: Run, go: Callable[[], None]) -> None:
        if self._takes_turns and run.can_carry:
            self.attribution.turns.enter(run, go)
        else:
            go()

    def takes_over(self, call: Call, error: Message) -> bool:
        """Whether an error is the server's way of asking, and is now being dealt with."""
        if call.request.method not in CARRIERS or call.cancelled or not questions.url_questions_in(error):
            return False
        serve_later(call, self._url_questions.ask(call, error, self._chains[call.origin.revision], self.serve))
        return True

    def follow_task(self, call: Call, created: Fields, chain: Chain) -> None:
        source = self._tasks.begin(Report.read(created["task"]), call.request, chain)
        if tasks.has_extension(call.origin.envelope.capabilities) and not call.cancelled:
            modern_face.present(self._pool.board, call, source, created.get("_meta"))
        else:
            source.wait_for(call)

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
                self.place(question, during if isinstance(during, Run) else None)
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
            running = [during] if during else [call for call in self.attribution.running if isinstance(call, Run)]
            deliver_notice(message, running, self._pool.one_client)

    def place(self, question: Question, owner: Run | None = None) -> None:
        method, running = question.request.method, self.attribution.running
        if method not in QUESTIONS:
            return question.refuse(f"A modern client cannot be sent {method}", METHOD_NOT_FOUND)
        refusal = questions.refusal(question.request, self.hello["capabilities"])
        if owner is not None and not owner.can_carry:
            return self._outside(question)
        during_a_call = bool(self.attribution.parked) or any(call.can_carry for call in running)
        if method == LIST_ROOTS and refusal is None and self.roots.heard(question, during_a_call=during_a_call):
            return self._unblock_lists()
        if owner is not None:
            owner.asks_on_its_stream = True
            return owner.take(question)
        if refusal and len(running) > 1 and not self._takes_turns and not self._pool.one_client:
            return question.respond(refusal)
        self._takes_turns = self._can_be_asked  # An HTTP server, too, may ask outside the call's stream.
        return self.attribution.place(question)

    def disconnected(self, reason: str) -> None:
        self._questions.drop_all()
        self.attribution.turns.open_up()
        self._pool.forget(self)

    def _logs_too_little(self, level: str | None) -> bool:
        return level is not None and not logs.covers(self._log_level, level)

    async def _prepare(self, call: Call, tool: Tool | None) -> None:
        envelope = call.origin.envelope
        if tool is None:
            tool = await self._tools.fetch(call.request, {})
        if self._logs_too_little(level := envelope.log_level):
            await self.connection.request(request("logging/setLevel", {"level": level}))
            self._log_level = level
        if call.request.method in CARRIERS:
            await self._ask_ownerless(call)
        self._run(call, tool)

    async def _ask_ownerless(self, call: Call) -> None:
        capabilities = call.origin.envelope.capabilities
        taken = [question for question in self._ownerless if not questions.undeclared(question.request, capabilities)]
        self._ownerless = [question for question in self._ownerless if question not in taken]
        try:
            replies = await ask_client(call, [question.request for question in taken]) if taken else []
            for question, reply in zip(taken, replies, strict=True):
                question.respond(reply)
        finally:
            self._ownerless += [question for question in taken if question.is_open]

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
        self.in_turn(run, run.start)
        if self._ownerless or self.roots.unanswered:
            self._unblock_lists()

    def _outside(self, question: Question) -> None:
        """No call owns this question."""
        method = question.request.method
        if refusal := questions.refusal(question.request, self.hello["capabilities"]):
            question.respond(refusal)
        elif method == LIST_ROOTS:
            self.roots.heard(question, during_a_call=False)
        elif self._pool.one_client or not self.connection.holds_state:
            self._ownerless.append(question)
        else:
            # It may stem from a call that has ended, and the next call's client would be a bystander.
            log.warning("refused a question that came outside any call", method=method)
            question.refuse("A modern client can be asked only during one of its calls")
        self._unblock_lists()

    def _unblock_lists(self) -> None:
        def refuse_if_stuck(calls: list[object]) -> None:
            if any(call in self.attribution.running for call in calls):
                for question in [*self._ownerless, *self.roots.unanswered]:
                    question.refuse("A modern client can be asked only during a tool call, a prompt or a read")
                    self._withdrawn(question)

        if lists := [call for call in self.attribution.running if not call.can_carry]:
            later(_PATIENCE_OF_A_LIST, refuse_if_stuck, lists)

    def _withdrawn(self, question: Question) -> None:
        self.attribution.forget(question)
        self._tasks.withdraw(question)
        self.roots.gave_up(question)
        if question in self._ownerless:
            self._ownerless.remove(question)
        if owner := self.owners.get(question):
            owner.let_go(question)
