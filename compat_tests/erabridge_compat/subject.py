"""The server that is being examined."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from erabridge_adapters.revisions import LEGACY, MODERN
from erabridge_compat.client import Answerer, Client
from erabridge_compat.protocol import Json, ProtocolError, at
from erabridge_compat.wires import HttpWire, SseWire, StdioWire, Wire, WireError

LISTS = {
    "tools": ("tools/list", "name"),
    "prompts": ("prompts/list", "name"),
    "resources": ("resources/list", "uri"),
    "resourceTemplates": ("resources/templates/list", "uriTemplate"),
}

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY$|APIKEY", re.IGNORECASE)
_START_WAIT = 120
_MOST_PAGES = 1000


class CannotRunError(Exception):
    """The message is one line that names the cause."""


@dataclass(frozen=True)
class NamedCall:
    """A tool call that the user has allowed."""

    name: str
    arguments: Json = field(default_factory=dict)
    expect: Literal["result", "denied", "approval"] = "result"

    @property
    def params(self) -> Json:
        return {"name": self.name, "arguments": self.arguments}


def target_from(words: str) -> str | list[str]:
    """A URL, or a command in one string."""
    if words.lower().startswith(("http://", "https://")):
        return words
    return (
        [word.strip('"') for word in shlex.split(words, posix=False)] if sys.platform == "win32" else shlex.split(words)
    )


def decline(question: Json) -> Json:
    """The only answers that are safe to give in a user's absence."""
    if question["method"] == "sampling/createMessage":
        return {"role": "assistant", "model": "none", "content": {"type": "text", "text": ""}}
    return {"roots": []} if question["method"] == "roots/list" else {"action": "decline"}


@dataclass
class Subject:
    target: str | Sequence[str]
    """A URL, or a command."""
    headers: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] | None = None
    cwd: str | None = None
    calls: Sequence[NamedCall] = ()
    denied_resources: Sequence[str] = ()
    second_headers: Mapping[str, str] = field(default_factory=dict)
    """Another caller's credential."""
    transport: str = ""
    greetings: dict[str, Json] = field(default_factory=dict)
    """The result of `server/discover` or `initialize`, for each revision that it speaks, newest first."""

    @property
    def name(self) -> str:
        """As it may be shown: a URL's user, path and query may hold a key, and so may a command's arguments."""
        if isinstance(self.target, str):
            parts = urlsplit(self.target)
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return os.path.basename(self.target[0])

    @property
    def secrets(self) -> list[str]:
        """What no report may show."""
        headers = [value.rpartition(" ")[2] for value in (*self.headers.values(), *self.second_headers.values())]
        variables = [value for name, value in (self.env or os.environ).items() if _SECRET_NAME.search(name)]
        url = urlsplit(self.target if isinstance(self.target, str) else "")
        in_url = [url.password or "", *(value for _, value in parse_qsl(url.query))]
        return [secret for secret in (*headers, *variables, *in_url) if len(secret) >= 8]

    def hide_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[hidden]").replace(json.dumps(secret)[1:-1], "[hidden]")
        return text

    def bridged(self) -> "Subject":
        """The same server behind `erabridge run`. A URL and its headers may hold secrets, so they go by variables."""
        command = [sys.executable, "-P", "-m", "erabridge", "run"]
        if not isinstance(self.target, str):
            return Subject([*command, "--", *self.target], env=self.env, cwd=self.cwd)
        headers = {f"ERABRIDGE_HEADER_{n}": f"{name}: {value}" for n, (name, value) in enumerate(self.headers.items())}
        return Subject([*command, "--from-env"], env={**os.environ, **headers, "ERABRIDGE_URL": self.target})

    def wire(self, headers: Mapping[str, str] | None = None) -> Wire:
        if not isinstance(self.target, str):
            return StdioWire(self.target, self.env, self.cwd, grace=0.3)
        return (SseWire if self.transport == SseWire.name else HttpWire)(
            self.target, self.headers if headers is None else headers
        )

    @contextlib.asynccontextmanager
    async def client(
        self,
        revision: str,
        capabilities: Json | None = None,
        *,
        answer: Answerer = decline,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Client]:
        async with contextlib.AsyncExitStack() as stack:
            async with asyncio.timeout(_START_WAIT):
                client = await stack.enter_async_context(
                    Client(self.wire(headers), revision, capabilities=capabilities, answer=answer)
                )
            yield client

    async def find_revisions(self, *, newest_only: bool = False) -> None:
        self.transport = HttpWire.name if isinstance(self.target, str) else StdioWire.name
        causes = [await self._try_modern(revision) for revision in MODERN]
        for transport in dict.fromkeys(
            [self.transport, SseWire.name if isinstance(self.target, str) else self.transport]
        ):
            if self.greetings and (newest_only or transport != self.transport):
                return
            self.transport = transport
            for revision in LEGACY:
                agreed = [known for known in self.greetings if known in LEGACY]
                if not agreed or (revision < min(agreed) and not newest_only):
                    causes.append(await self._try_legacy(revision))
                    if causes[-1] is not None and "version" not in causes[-1].lower():
                        break
        if not self.greetings:
            raise CannotRunError(f"{self.name} speaks no revision of MCP: {causes[len(MODERN)]}")

    async def _try_modern(self, revision: str) -> str | None:
        try:
            async with self.client(revision) as client, asyncio.timeout(_START_WAIT):
                probe, nudges = client.start("server/discover"), []
                # A legacy server may stay silent, or be dying. Its answer to something that it knows shows which.
                while not (await asyncio.wait([probe.reply], timeout=0.3))[0]:
                    if any(nudge.reply.done() for nudge in nudges[:-1]):
                        return "it is silent"
                    nudges.append(
                        client.start_message({"jsonrpc": "2.0", "id": f"nudge {len(nudges)}", "method": "ping"})
                    )
                offered = at(probe.reply.result(), "result", "supportedVersions")
                if isinstance(offered, list) and revision in offered:
                    self.greetings[revision] = probe.reply.result()["result"]
                elif await _lists_as_modern(client):
                    self.greetings[revision] = {"capabilities": {"tools": {}}}  # Modern, but without discovery.
        except (WireError, TimeoutError) as error:
            return str(error)
        return None

    async def _try_legacy(self, revision: str) -> str | None:
        try:
            async with self.client(revision) as client:
                if (agreed := client.greeting.get("protocolVersion")) in LEGACY:
                    self.greetings.setdefault(str(agreed), client.greeting)
        except (WireError, ProtocolError, TimeoutError) as error:
            return str(error) or "it did not answer"
        return None


async def _lists_as_modern(client: Client) -> bool:
    listing = client.start("tools/list")
    return bool(
        (await asyncio.wait([listing.reply], timeout=1))[0] and at(listing.reply.result(), "result", "resultType")
    )


async def entries_of(client: Client, kind: str) -> list[Any]:
    """All pages of one of the `LISTS`."""
    entries, cursors = list[Any](), list[Any]()
    while len(cursors) < _MOST_PAGES:
        page = await client.request(LISTS[kind][0], {"cursor": cursors[-1]} if cursors else None)
        entries += page[kind] if isinstance(page.get(kind), list) else ()
        if (cursor := page.get("nextCursor")) is None or cursor in cursors:
            break
        cursors.append(cursor)
    return entries


def offers(greeting: Json, kind: str) -> bool:
    return at(greeting, "capabilities", "resources" if kind == "resourceTemplates" else kind) is not None


def questions_for(revision: str) -> Json:
    """The capabilities of a client that can be asked anything."""
    elicitation = {"form": {}, "url": {}} if revision >= "2025-11-25" else Json()
    return {"sampling": {}, "roots": {}} | ({"elicitation": elicitation} if revision >= "2025-06-18" else {})
