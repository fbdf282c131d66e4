"""One caller's legacy sessions, and which of them serves a stateless request."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from erabridge.awaiting import ask_client, serve_later
from erabridge.background import Shared, spawn, within
from erabridge.calls import Call, Relay, Serve
from erabridge.options import Options
from erabridge.route.habits import Habits
from erabridge.route.listeners import Listeners
from erabridge.route.parking import unusable_state
from erabridge.route.roots import LIST_ROOTS, RootsHabit
from erabridge.route.run import tool_of
from erabridge.route.shared import SharedSession
from erabridge.route.tasks.board import Board
from erabridge.upstream.connection import Connection
from erabridge_adapters.codec import Fields
from erabridge_adapters.era import opening
from erabridge_adapters.era.subscriptions import LISTEN
from erabridge_adapters.messages import Message, RpcError, request, result_of
from erabridge_adapters.methods import CARRIERS

_ALL_QUESTIONS: Fields = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}
_FIRST_WORDS = 0.05
"""How long a new session is given to ask for roots before its first call."""


class Pool:
    def __init__(
        self,
        options: Options,
        one_client: bool,
        board: Board,
        connect: Callable[[Fields], Awaitable[Connection | None]],
        reroute: Serve,
    ) -> None:
        """`connect` gives None once the server turns out to be modern. `reroute` then knows the way."""
        self.limits, self.one_client, self.board, self.reroute = options.limits, one_client, board, reroute
        self._sharing, self._connect = options.sharing, connect
        self.habits = Habits()
        self.roots = RootsHabit(self._try_idle_session if options.sharing == "caller" else None)
        self._sessions: dict[SharedSession, str] = {}
        self._by_key: dict[str, list[SharedSession]] = {}
        self._opening: dict[str, Shared[SharedSession | None]] = {}
        self.listeners = Listeners(self._sessions, self._session_for)
        self._closed = False

    @property
    def is_in_use(self) -> bool:
        return bool(self._sessions or self._opening or self.listeners)

    def serve(self, call: Call) -> None:
        request = call.request
        sessions = self._by_key.get(self._key_of(call))
        if not sessions or request.method == LISTEN or self._may_need_roots(call):
            serve_later(call, self._serve_when_ready(call))
        else:
            _refuse_foreign_state(request)
            sessions[0].serve(call)

    def notify(self, notification: Message) -> None:
        for session in self._sessions:
            session.connection.send(notification)

    def forget(self, session: SharedSession) -> None:
        key = self._sessions.pop(session, None)
        if key is not None and session in (sessions := self._by_key.get(key, [])):
            sessions.remove(session)
            if not sessions:
                del self._by_key[key]
        if not self._closed:
            self.listeners.session_ended(session)

    def close(self) -> None:
        self._closed = True
        self.listeners.close()
        for opening_session in self._opening.values():
            opening_session.cancel()

    def _key_of(self, call: Call) -> str:
        return "" if self._sharing == "single" else call.origin.envelope.session_key

    def _may_need_roots(self, call: Call) -> bool:
        habit = self.roots
        if not (habit.keeps or habit.tools or habit.trial) or call.request.method not in CARRIERS:
            return False
        is_unsure = habit.trial is not None and not habit.trial.done()
        return "roots" in call.origin.envelope.capabilities and (is_unsure or habit.matter_to(tool_of(call.request)))

    async def _serve_when_ready(self, call: Call) -> None:
        if (session := await self._session_for(call)) is None:
            return self.reroute(call)
        if self._sharing == "call":
            call = _SoleCall(call, session)
            return serve_later(call, self._serve_on(session, call))
        return await self._serve_on(session, call)

    async def _serve_on(self, session: SharedSession, call: Call) -> None:
        _refuse_foreign_state(call.request)
        if call.request.method == LISTEN:
            return await self.listeners.add(call, session)
        if self._may_need_roots(call) and self.roots.trial is not None:
            await asyncio.wait([self.roots.trial])
        chosen = await self._session_with_roots(call, session) if self._may_need_roots(call) else session
        return self.reroute(call) if chosen is None else chosen.serve(call)

    async def _session_with_roots(self, call: Call, first: SharedSession) -> SharedSession | None:
        if self._sharing == "single" and (first.placement.roots.answer is not None or not self.roots.keeps):
            return first
        [reply] = await ask_client(call, [request(LIST_ROOTS)])
        roots = result_of(reply)
        session: SharedSession | None = first
        if self._sharing == "caller":
            key = self._key_of(call)
            while not (
                session := next((each for each in self._by_key.get(key, ()) if each.placement.roots.suits(roots)), None)
            ):
                if await self._open_shared(key, first.hello) is None:
                    return None
        assert session is not None
        session.placement.roots.bind(roots)
        session.placement.roots.callers[call] = False
        await session.placement.roots.settle()
        return session

    async def _session_for(self, call: Call) -> SharedSession | None:
        key, hello = self._key_of(call), call.origin.envelope.hello
        if self._sharing == "call":
            return await self._open(key, hello)
        if sessions := self._by_key.get(key):
            return sessions[0]
        if self._sharing == "single":
            # The one session serves clients that have not come yet.
            hello = opening.hello({**hello["capabilities"], **_ALL_QUESTIONS}, hello["clientInfo"])
        return await self._open_shared(key, hello)

    async def _open_shared(self, key: str, hello: Fields) -> SharedSession | None:
        async def open_once() -> SharedSession | None:
            try:
                session = await self._open(key, hello)
            finally:
                del self._opening[key]
            if session in self._sessions:
                self._by_key.setdefault(key, []).append(session)
            return session

        return await self._opening.setdefault(key, Shared()).get(open_once)

    async def _open(self, key: str, hello: Fields) -> SharedSession | None:
        if (connection := await self._connect(hello)) is None:
            return None
        session = SharedSession(self, connection, hello)
        with contextlib.ExitStack() as unless_opened:
            unless_opened.callback(connection.close)
            if connection.ending is None:
                self._sessions[session] = key
            await self.listeners.session_opened(session)
            if "roots" in hello["capabilities"]:
                await within(_FIRST_WORDS, session.placement.roots.was_asked.wait())
            unless_opened.pop_all()
        return session

    def _try_idle_session(self, hello: Fields, wait: float) -> asyncio.Task[None]:
        async def see_if_it_asks() -> None:
            with contextlib.suppress(RpcError):
                if session := await self._open("", hello):
                    await within(wait, session.placement.roots.was_asked.wait())
                    session.connection.close()

        return spawn(see_if_it_asks())


class _SoleCall(Relay):
    """A call with a session of its own, which ends with it."""

    def __init__(self, parent: Call, session: SharedSession) -> None:
        super().__init__(parent, parent.request)
        self._session = session

    def finish(self, reply: Message) -> None:
        self._session.close_when_unused()
        super().finish(reply)

    def cancel(self, reason: str | None = None) -> None:
        super().cancel(reason)
        self._session.connection.close()


def _refuse_foreign_state(request: Message) -> None:
    # A legacy server hands out no state. To run the request without it would run the tool a second time.
    if request.params and "requestState" in request.params and request.param("requestState") is not None:
        raise unusable_state()
