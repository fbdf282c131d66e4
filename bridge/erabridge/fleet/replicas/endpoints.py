"""A server's endpoints on one replica of several: they know which requests are another's."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from erabridge.calls import Caller
from erabridge.fleet.backend import Backend, handle_in
from erabridge.fleet.replicas.hop import Hop
from erabridge.fleet.replicas.members import Members
from erabridge.fleet.rollout import Rollout
from erabridge.front.asgi import Http, HttpError
from erabridge.front.desk import Desk
from erabridge.front.endpoints import Endpoints, sse_session_id
from erabridge.state.store import Store, StoreError
from erabridge_adapters.era import tasks
from erabridge_adapters.era.envelope import envelope_of
from erabridge_adapters.messages import INTERNAL_ERROR, Message, RpcError, failure

_ERA_WAIT = 2.0


class SharedEndpoints(Endpoints):
    def __init__(self, desk: Desk, rollout: Rollout, members: Members, hop: Hop, store: Store) -> None:
        super().__init__(desk)
        self._rollout, self._members, self._hop, self._store = rollout, members, hop, store
        self._is_closed = False
        self.sessions.id_prefix = f"{members.me}."
        self.handlers = {place: partial(self._here_or_there, place, here) for place, here in self.handlers.items()}

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await super().close()

    async def _here_or_there(
        self, place: tuple[str, str], here: Callable[[Http, Caller], Awaitable[None]], http: Http, caller: Caller
    ) -> None:
        has_arrived = self._hop.has_arrived(http)
        parsed = await self.read(http) if place[1] == "POST" else None
        request = parsed if isinstance(parsed, Message) and parsed.method else None
        id = None if request is None else request.id
        try:
            while not has_arrived and (replica := await self._holder(place, http, request, caller)) != self._members.me:
                if await self._hop.send(replica, http, request):
                    return None
                self._members.found_dead(replica)
        except (StoreError, RpcError) as error:
            refusal = HttpError(503 if isinstance(error, StoreError) else 200, "")
            refusal.reply = (
                error.reply.with_id(id) if isinstance(error, RpcError) else failure(INTERNAL_ERROR, str(error), id=id)
            )
            raise refusal from None
        # Answers and cancellations stay, since they may be for the calls that still run here.
        if self._members.has_left and (id is not None or place[1] == "GET") and await self._hop.pass_on(http, request):
            return None
        if self._is_closed and self._rollout.current is None:
            raise HttpError(404, "This server was removed from the bridge", id)
        return await (here(http, caller) if parsed is None or place[0] != "mcp" else self.take(http, caller, parsed))

    async def _holder(self, place: tuple[str, str], http: Http, request: Message | None, caller: Caller) -> str:
        members = self._members
        request = request if place[0] == "mcp" else None
        is_modern = request is not None and envelope_of(request).version is not None
        opens_session = place[0] == "sse" or (request is not None and request.method == "initialize" and not is_modern)
        if not (is_modern or opens_session):
            replica, dot, _ = (http.header(b"mcp-session-id") or sse_session_id(http)).partition(".")
            return replica if dot and await members.is_alive(replica) else members.me
        rollout = self._rollout
        sides: Sequence[Backend | None] = [rollout.current, rollout.next]
        if request is not None and handle_in(request):
            if holder := await self._of_handle(request, caller):
                return holder
            sides = [
                each for each in self._versions() if each.gate.sealing and each.gate.sealing.owns(request, caller)
            ][:1]
            if not sides:  # It may be of a version that was replaced before this replica started.
                return await members.owner_of(rollout.options.name, caller.name)
        elif rollout.current is not None and not (opens_session or rollout.plan.stateless):
            sides = [rollout.at(rollout.position_of(caller))]
        for side in sides:
            if side is not None and await self._needs_owner(side, None if opens_session else request):
                return await members.owner_of(rollout.options.name, caller.name)
        return members.me

    def _versions(self) -> list[Backend]:
        return [*self._rollout.backends, *self._rollout.former]

    async def _of_handle(self, request: Message, caller: Caller) -> str | None:
        if (replica := self.desk.parking.holder_of(request, caller)) is not None:
            if await self._members.is_alive(replica):
                return replica
            raise RpcError(INTERNAL_ERROR, "The replica that held this call has stopped, and the call with it")
        handle = handle_in(request)
        for backend in self._versions():
            gate = backend.gate
            if gate.sealing and (task := gate.route.board.key_of(gate.sealing.open_id(handle, caller), caller)):
                if task in gate.route.board:
                    return self._members.me
                with contextlib.suppress(StoreError):
                    if (row := await self._store.get(gate.options.identity, task)) is not None:
                        if row.owner and await self._members.is_alive(row.owner):
                            return row.owner
                        return None if backend.side == "retired" else self._members.me
            elif handle and backend.gave_out(handle) and backend.side == "retired":
                return self._members.me
        return None

    async def _needs_owner(self, backend: Backend, request: Message | None) -> bool:
        """`request` is None for the opening of a legacy session."""
        options = backend.gate.options
        if self._rollout.plan.stateless:  # But a process knows only the tasks that it began.
            return not options.url and request is not None and tasks.has_extension(envelope_of(request).capabilities)
        if backend.era is None and options.url and backend.side != "retired":
            await backend.gate.route.answers(_ERA_WAIT)
        if backend.era == "legacy":
            return options.sharing == "single" or (options.sharing == "caller" and request is not None)
        return backend.era is None or not options.url
