"""What a case is, and the bench that it runs on."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from erabridge_adapters.revisions import BY_NAME
from erabridge_compat.client import Client, Exchange
from erabridge_compat.protocol import TASKS, Json, ProtocolError, at, is_modern
from erabridge_compat.subject import NamedCall, Subject, entries_of, offers, questions_for
from erabridge_compat.wires import Delivery, WireError

Level = Literal["MUST", "SHOULD"]
SPECIFICATION = "https://modelcontextprotocol.io/specification"

_STRAGGLER_WAIT = 0.25
_LIVENESS_WAIT = 3.0


class FailedError(Exception):
    pass


class SkippedError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise FailedError(otherwise)


def skip(reason: str) -> NoReturn:
    raise SkippedError(reason)


def gist(reply: Json | None) -> str:
    """A reply in a few words."""
    return "no reply" if reply is None else f"error {at(reply, 'error', 'code')}" if "error" in reply else "a result"


def expect_code(reply: Json | None, code: int) -> None:
    require(at(reply, "error", "code") == code, f"expected error {code}, and got {gist(reply)}")


class Bench:
    """One revision of one server. Its client is started again if the server has died."""

    client: Client

    def __init__(self, subject: Subject, revision: str) -> None:
        self.subject, self.revision, self.is_modern = subject, revision, is_modern(revision)
        self.greeting = subject.greetings[revision]
        self.clients: list[Client] = []
        """All that were ever connected."""
        self.lasting, self.passing = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
        self.patience = 15.0
        self.is_running = False
        self._lists: dict[str, list[Any]] = {}
        self._calls: dict[str, Exchange] = {}

    @property
    def has_tasks(self) -> bool:
        path = ("extensions", TASKS) if self.is_modern else ("tasks",)
        return self.revision >= "2025-11-25" and at(self.greeting, "capabilities", *path) is not None

    @property
    def harmless(self) -> str:
        """A method that the server has, and that changes nothing."""
        return (
            "server/discover"
            if self.is_modern and "supportedVersions" in self.greeting
            else "tools/list"
            if offers(self.greeting, "tools")
            else "ping"
        )

    async def restart(self) -> None:
        await self.lasting.aclose()
        self.client = await self.lasting.enter_async_context(self.subject.client(self.revision))
        self.clients.append(self.client)
        self.is_running = True
        if self.is_modern:
            await asyncio.wait([self.client.start(self.harmless).reply], timeout=120)  # Its start is no case's time.

    async def another(self, capabilities: Json | None = None, **options: Any) -> Client:
        """A second connection, until the case ends."""
        self.clients.append(
            await self.passing.enter_async_context(self.subject.client(self.revision, capabilities, **options))
        )
        self.clients[-1].input_schemas = self.client.input_schemas
        return self.clients[-1]

    async def askable(self, **options: Any) -> Client:
        """A second connection, which declares all that it can."""
        return await self.another(
            questions_for(self.revision) | ({"extensions": {TASKS: {}}} if self.is_modern else {}), **options
        )

    async def is_alive(self) -> bool:
        """A broken server may exit only when it reads another line, so it is sent several."""
        deadline, asked = asyncio.get_running_loop().time() + _LIVENESS_WAIT, []
        while asyncio.get_running_loop().time() < deadline:
            asked.append(self.client.start(self.harmless, id=f"alive {len(self.client.exchanges)}").reply)
            if done := (await asyncio.wait(asked, timeout=0.2, return_when=asyncio.FIRST_COMPLETED))[0]:
                return all(reply.exception() is None for reply in done)
        return False

    async def provoke(self, message: Any, headers: dict[str, str] | None = None) -> tuple[Json | None, Delivery]:
        """Send what a server may leave unanswered. Once a later request has its reply, this one's is not waited for long."""
        client, delivery, seen = self.client, Delivery(), len(self.client.received)

        def replies() -> list[Json]:
            others = [each for each in client.received[seen:] if "method" not in each]
            return [
                each for each in others if not isinstance(id := each.get("id"), int | str) or id not in client.exchanges
            ]

        sending = asyncio.create_task(client.send(message, headers, delivery))
        await asyncio.wait([sending], timeout=4 * _STRAGGLER_WAIT)
        with contextlib.suppress(TimeoutError, WireError):
            if not replies() and (delivery.status or 0) < 400 and await self.is_alive():
                await asyncio.wait_for(client.wait_until(replies), _STRAGGLER_WAIT)
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
        return next(iter(replies()), None), delivery

    async def probe(self, method: str, params: Json | None = None) -> tuple[Json | None, Delivery]:
        return await self.provoke(self.client.message(method, params, id=f"probe {len(self.client.transcript)}"))

    async def listed(self, kind: str) -> list[Any]:
        if not offers(self.greeting, kind):
            skip(f"the server has no {kind}")
        if kind not in self._lists:
            try:
                self._lists[kind] = await entries_of(self.client, kind)
            except ProtocolError as error:
                skip(f"the {kind} cannot be listed: {error}")
        return self._lists[kind]

    async def schemas(self) -> list[tuple[str, Any]]:
        keys = ("inputSchema", "outputSchema")
        found = [
            (f"{at(tool, 'name')}'s {key}", tool[key])
            for tool in await self.listed("tools")
            for key in keys
            if at(tool, key) is not None
        ]
        return found or skip("the server lists no schema")

    async def named_calls(self, expect: str = "result") -> list[NamedCall]:
        flag = {"result": "--call", "denied": "--denied-call", "approval": "--gated-call"}[expect]
        if not (calls := [call for call in self.subject.calls if call.expect == expect]):
            skip(f"no call was named with {flag}")
        await self.listed("tools")
        return calls

    async def plain_calls(self) -> list[Exchange]:
        """Each named call, made once for all the cases that look at it, by a client that declares nothing."""
        for number, call in enumerate(await self.named_calls()):
            if (key := repr(call)) not in self._calls:
                self._calls[key] = self.client.start(
                    "tools/call", {**call.params, "_meta": {"progressToken": f"call {number}"}}
                )
            await self._calls[key]
        return list(self._calls.values())


@dataclass(frozen=True)
class Case:
    id: str
    group: str
    level: Level
    page: str
    """Its place in the specification: a page of the revision, or a whole URL."""
    fix: str
    run: Callable[[Bench], Awaitable[None]]
    since: str = ""
    until: str = "9999"
    transport: Literal["stdio", "http"] | None = None

    @property
    def requirement(self) -> str:
        return " ".join((self.run.__doc__ or "").split())

    @property
    def revisions(self) -> list[str]:
        return [name for name in BY_NAME if self.since <= name <= self.until]

    def source(self, revision: str) -> str:
        legacy, _, modern = self.page.partition(" | ")
        page = modern if modern and is_modern(revision) else legacy
        return page if "://" in page else f"{SPECIFICATION}/{revision}/{page}"


CASES: list[Case] = []
MODERN, LAST_LEGACY = "2026-07-28", "2025-11-25"
JSON_RPC = "https://www.jsonrpc.org/specification#error_object"
HTTP_PAGE = "basic/transports | basic/transports/streamable-http"


def case(level: Level, page: str, fix: str, **where: Any) -> Callable[[Callable[[Bench], Awaitable[None]]], None]:
    """The function's name is the case's id, its module the group, and its docstring the requirement."""

    def register(run: Callable[[Bench], Awaitable[None]]) -> None:
        group = run.__module__.rpartition(".")[2].replace("_", " ")
        CASES.append(Case(run.__name__.replace("_", "-"), group, level, page, fix, run, **where))

    return register
