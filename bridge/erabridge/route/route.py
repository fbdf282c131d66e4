"""The way to one server, with a lane for each caller."""

import asyncio

from erabridge.background import Shared, within
from erabridge.calls import ANYONE, Call, Caller, LegacyClient, Origin, exchange, serve_later
from erabridge.host import Host
from erabridge.options import Options
from erabridge.route.direct import DirectSession
from erabridge.route.emulated import EmulatedSession
from erabridge.route.modern import ModernBackend
from erabridge.route.pool import Pool
from erabridge.route.seat import Partner, Seat
from erabridge.route.tasks import modern_face
from erabridge.route.tasks.board import Board
from erabridge.route.tasks.legacy_face import Lists
from erabridge.route.tasks.promotion import OffersTasks, Promotable
from erabridge.route.tasks.recovery import Recovery
from erabridge.upstream.connection import Connection
from erabridge.upstream.link import UNAUTHORIZED, Refusal
from erabridge.upstream.server import Server
from erabridge_adapters.codec import Fields
from erabridge_adapters.era import opening, tasks
from erabridge_adapters.era.envelope import envelope_of
from erabridge_adapters.era.subscriptions import LISTEN
from erabridge_adapters.messages import Message
from erabridge_adapters.revisions import NEWEST_MODERN, Era, Revision


class Route:
    def __init__(self, options: Options, host: Host) -> None:
        self.options = options
        self.one_client, keeper = host.one_client, host.keeper
        self.server = Server(options, host, keeps_spare=not (host.one_client or host.is_fleet))
        self.revision: Revision | None = None
        """The one that the server last spoke."""
        self.spoken: dict[Revision, Revision] = {}
        """By the client's revision, since a server of several revisions answers each in its own."""
        self.board = Board(
            options.identity,
            keeper.lasting,
            keeper.store,
            options.limits,
            Recovery(self.server, self._serve_plainly).resume,
        )
        self._lanes: dict[str, Lane] = {}
        self._lanes_in_use = 0
        self._checking: Shared[bool] = Shared()

    def serve(self, call: Call) -> None:
        origin = call.origin
        lane = self._lanes.get(origin.caller.name) or self._lane(origin.caller)
        if origin.client is not None:
            lane.seat_of(origin.client, origin).serve(call)
        elif self.options.task_after is None:
            lane.serve_modern(call)
        else:
            self._with_own_tasks(call, self.options.task_after, lane).hand_to(lane.serve_modern)

    def _with_own_tasks(self, call: Call, after: float, lane: "Lane") -> Call:
        method = call.request.method
        if method == "tools/call" and tasks.has_extension(call.origin.envelope.capabilities):
            return Promotable(call, after, self.board, lane.serve_modern, self.options.limits)
        if method in tasks.MODERN_METHODS:
            tasks.require_extension(call.origin.envelope)
        return (
            OffersTasks(call, call.request) if method == "server/discover" or method in tasks.MODERN_METHODS else call
        )

    def _serve_plainly(self, call: Call) -> None:
        self._lane(call.origin.caller).serve_modern(call)

    def notify(self, notification: Message, origin: Origin) -> None:
        lane = self._lane(origin.caller)
        if origin.client is None:
            lane.notify_modern(notification)
        else:
            lane.seat_of(origin.client, origin).notify(notification)

    def revision_for(self, client: Revision) -> Revision | None:
        """The one in which the server gets such a client's requests, if that is known yet."""
        return self.spoken.get(client) or self.revision

    def spoken_with(self, origin: Origin) -> str | None:
        revision = self.revision_for(origin.revision)
        return revision.name if revision else None

    async def answers(self, wait: float) -> bool:
        """Whether the server answers now, within `wait` seconds."""
        check = asyncio.ensure_future(self._checking.get(self._check))
        return await within(wait, check) and check.result()

    async def _check(self) -> bool:
        if not self.server.connections:
            discover = opening.discover(opening.hello({}), NEWEST_MODERN)
            origin = Origin(ANYONE, NEWEST_MODERN, envelope_of(discover))
            reply = await exchange(self.serve, discover, origin)
            return reply.error is None or (reply.code == UNAUTHORIZED and self.server.judges_callers)
        connection = max(self.server.connections, key=lambda connection: connection.used_at)
        assert connection.heartbeat is not None
        reply = await connection.request(connection.heartbeat)
        if type(reply) is Refusal:
            connection.doubt()
        return type(reply) is Message or (reply.code == UNAUTHORIZED and self.server.judges_callers)

    async def close(self) -> None:
        self._checking.cancel()
        await self.board.close()
        for lane in self._lanes.values():
            lane.close()
        await self.server.close()

    def _lane(self, caller: Caller) -> "Lane":
        if caller.name not in self._lanes:
            if len(self._lanes) > 2 * self._lanes_in_use + 100:
                self._lanes = {name: lane for name, lane in self._lanes.items() if lane.is_in_use}
                self._lanes_in_use = len(self._lanes)
            self._lanes[caller.name] = Lane(self, caller)
        return self._lanes[caller.name]


class Lane:
    """All that one caller has at a server. Two lanes share no connection."""

    def __init__(self, route: Route, caller: Caller) -> None:
        self._route, self._caller = route, caller
        self._modern: ModernBackend | None = None
        self._pool = Pool(route.options, route.one_client, route.board, self._connect_for_pool, self._serve_at_server)
        self._seats: dict[LegacyClient, Seat] = {}
        self._connecting = asyncio.Lock()

    @property
    def is_in_use(self) -> bool:
        return bool(self._seats) or self._has_modern() or self._pool.is_in_use

    def serve_modern(self, call: Call) -> None:
        request, board = call.request, self._route.board
        if request.method in tasks.MODERN_METHODS and board.key_of(request.param("taskId"), self._caller):
            tasks.require_extension(call.origin.envelope)
            serve_later(call, modern_face.serve(board, call))
        elif request.method == LISTEN and request.param("notifications", tasks.TASK_IDS):
            tasks.require_extension(call.origin.envelope)
            serve_later(call, modern_face.listen(board, call, self._serve_at_server))
        else:
            self._serve_at_server(call)

    def _serve_at_server(self, call: Call) -> None:
        if self._modern is not None and self._modern.connection.ending is None:
            self._modern.serve(call)
        else:
            self._pool.serve(call)

    def notify_modern(self, notification: Message) -> None:
        if self._has_modern():
            assert self._modern is not None
            self._modern.connection.send(notification)
        else:
            self._pool.notify(notification)

    def seat_of(self, client: LegacyClient, origin: Origin) -> Seat:
        if (seat := self._seats.get(client)) is None:
            seat = self._seats[client] = Seat(client, origin, self._partner_for)
            client.farewells.append(lambda: self._seats.pop(client).close())
        return seat

    def close(self) -> None:
        self._pool.close()
        for seat in self._seats.values():
            seat.close()

    def _has_modern(self) -> bool:
        return self._modern is not None and self._modern.connection.ending is None

    async def _partner_for(self, seat: Seat) -> Partner:
        if self._route.options.sharing == "caller" and (session := await self._connect("legacy", seat.client.hello)):
            self._route.spoken[seat.origin.revision] = session.revision
            return DirectSession(seat, session, self._route.options.limits)
        route = self._route
        lists: Lists = "own" if route.one_client else None if self._caller is ANYONE else "callers"
        emulated = EmulatedSession(seat, self.serve_modern, self.notify_modern, route.options.limits)
        await emulated.open(route.board, lists)
        route.spoken[seat.origin.revision] = route.spoken.get(NEWEST_MODERN, NEWEST_MODERN)
        return emulated

    async def _connect_for_pool(self, hello: Fields) -> Connection | None:
        session = await self._connect("modern", hello)
        self._route.spoken[NEWEST_MODERN] = NEWEST_MODERN if session is None else session.revision
        return session

    async def _connect(self, preferred: Era, hello: Fields) -> Connection | None:
        """A new legacy session, or None if the one modern connection is to be used."""
        server = self._route.server
        # In turn while the outcome may be that one connection, and else side by side.
        async with self._connecting:
            wants_modern = preferred == "modern" or not server.may_speak("legacy")
            if wants_modern and self._has_modern():
                return None
            if server.may_speak("modern") and (wants_modern or not server.is_known):
                return self._keep_if_modern(await server.connect(preferred, hello, self._caller))
        return self._keep_if_modern(await server.connect(preferred, hello, self._caller))

    def _keep_if_modern(self, connection: Connection) -> Connection | None:
        self._route.revision = connection.revision
        if connection.revision.era == "legacy":
            return connection
        if self._has_modern():
            connection.close()
        else:
            self._modern = ModernBackend(connection, self._serve_at_server, self._route.one_client)
        return None
