"""Finds an HTTP server's era and transport."""

import time
from collections.abc import Mapping

from erabridge.calls import Caller
from erabridge.options import Options
from erabridge.trace import Trace
from erabridge.upstream import handshake
from erabridge.upstream.connection import Connection
from erabridge.upstream.dialer import Dialer
from erabridge.upstream.http import Endpoint
from erabridge.upstream.http_sse import HttpSseLink
from erabridge.upstream.link import Outage, Refusal
from erabridge.upstream.streamable import ModernHttpLink, SessionHttpLink
from erabridge_adapters.codec import Fields
from erabridge_adapters.era.errors import MODERN_REFUSALS
from erabridge_adapters.messages import RpcError, request
from erabridge_adapters.revisions import BY_NAME, NEWEST_MODERN, Era


class HttpDialer(Dialer):
    limit = "sessions"

    def __init__(self, options: Options, trace: Trace | None, headers: Mapping[str, str]) -> None:
        super().__init__(options, trace)
        self._endpoint = Endpoint(options.url or "", headers, options.limits)
        self.name = self._endpoint.name
        self._legacy_links: list[type[SessionHttpLink | HttpSseLink]] = [SessionHttpLink, HttpSseLink]

    async def detect(self, hello: Fields, caller: Caller) -> Connection:
        try:
            return await self.connect("modern", hello, caller)
        except handshake.WrongEraError:
            return await self.connect("legacy", hello, caller)
        except RpcError as error:
            if type(error.reply) is not Outage:
                raise
            # Some legacy servers answer any unknown method with status 500. Only a handshake that works decides.
            try:
                return await self.connect("legacy", hello, caller)
            except handshake.WrongEraError:
                raise error from None

    async def connect(self, era: Era, hello: Fields, caller: Caller) -> Connection:
        if era == "modern":
            with self._attempt(ModernHttpLink(self._endpoint, self.pinned or NEWEST_MODERN)) as connection:
                reply = await handshake.send_discover(connection, hello, self.pinned)
                await handshake.finish_discover(connection, hello, self.pinned, reply)
                return connection
        likely, other = self._legacy_links
        try:
            return await self._initialize(likely, hello)
        except handshake.WrongEraError as refused:
            if type(refused.reply) is not Refusal or refused.reply.code in MODERN_REFUSALS:
                raise
            try:
                connection = await self._initialize(other, hello)
            except handshake.WrongEraError:
                raise refused from None
        self._legacy_links = [other, likely]
        return connection

    def resume(self, session: Fields, caller: Caller) -> Connection | None:
        with self._attempt(link := SessionHttpLink(self._endpoint)) as connection:
            connection.revision, connection.heartbeat = BY_NAME[link.resume(session)], request("ping")
            # The server may still be working on the earlier bridge's requests, under their ids.
            connection.last_id = time.time_ns() // 1000
            return connection

    async def close(self) -> None:
        await super().close()
        await self._endpoint.close()

    async def _initialize(self, link: type[SessionHttpLink | HttpSseLink], hello: Fields) -> Connection:
        with self._attempt(link(self._endpoint)) as connection:
            reply = await handshake.send_initialize(connection, hello, self.pinned)
            await handshake.finish_initialize(connection, hello, self.pinned, reply)
            return connection
