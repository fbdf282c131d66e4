"""Hands one HTTP request to another replica, and its answer back as it comes."""

import asyncio
import random
from functools import cache
from urllib.parse import quote

import aiohttp
from yarl import URL

from erabridge.fleet.replicas.members import Members
from erabridge.front.asgi import Http, HttpError
from erabridge.handles import Sealer
from erabridge_adapters.codec import encode
from erabridge_adapters.era.subscriptions import LISTEN
from erabridge_adapters.messages import INTERNAL_ERROR, Message, RequestId, failure

_HEADER = b"erabridge-hop"
_PASSED_ON = "any"
"""From a replica that is stopping: the one that gets it finds the owner, as for a client's own request."""
_MISDIRECTED = 421
_CONNECT_WAIT = 2.0
_CHECK_EVERY = 15.0
"""Longer than a replica drains by default, since it leaves the list first."""
_OF_THE_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"upgrade", b"te"}
_LOST = "The replica that had this request has stopped. The request may have run, so it was not sent again"


class Hop:
    def __init__(self, members: Members, sealer: Sealer) -> None:
        self._members, self._sealer = members, sealer
        self._pass_for = cache(lambda replica: sealer.seal(replica, "hop"))
        self._session: aiohttp.ClientSession | None = None
        self._calls: set[asyncio.Task[bool]] = set()

    def has_arrived(self, http: Http) -> bool:
        """Whether another replica sent this here, so that it must go no further."""
        if (given := http.header(_HEADER)) in (None, _PASSED_ON):
            return False
        if self._sealer.open(given, "hop") != self._members.me:
            raise HttpError(_MISDIRECTED, "This was meant for another replica, or sealed with another ERABRIDGE_KEY")
        return True

    async def pass_on(self, http: Http, request: Message | None) -> bool:
        """Get rid of new work while this replica stops. False if no other is there to take it."""
        if _HEADER in http.headers:
            raise HttpError(_MISDIRECTED, "This replica is stopping")
        for replica in random.sample(others := self._members.others, len(others)):
            if await self.send(replica, http, request):
                return True
        return False

    async def send(self, replica: str, http: Http, request: Message | None) -> bool:
        """False if that replica is gone, and provably got nothing."""
        if (address := self._members.addresses.get(replica)) is None:
            return False
        id = None if request is None else request.id
        carrying = asyncio.ensure_future(self._carry(replica, address, http, id))
        if request is not None and request.method != LISTEN:
            self._calls.add(carrying)
        leaving = asyncio.ensure_future(_leaves(http))
        leaving.add_done_callback(lambda _: carrying.cancel())
        try:
            while not (await asyncio.wait([carrying], timeout=_CHECK_EVERY))[0]:
                if not await self._members.is_alive(replica):
                    carrying.cancel(_LOST)
        finally:
            leaving.cancel()
            self._calls.discard(carrying)
        return carrying.cancelled() or carrying.result()

    async def drain(self, seconds: float) -> None:
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    async def _carry(self, replica: str, address: str, http: Http, id: RequestId | None) -> bool:
        is_streaming = False
        try:
            async with self._request(replica, address, http) as answer:
                if answer.status == _MISDIRECTED:
                    return False
                headers = [header for header in answer.raw_headers if header[0].lower() not in _OF_THE_CONNECTION]
                rest = b"" if answer.content_length is None else await answer.read()
                await http.send({"type": "http.response.start", "status": answer.status, "headers": headers})
                if is_streaming := answer.content_length is None:
                    async for chunk in answer.content.iter_any():
                        await http.send({"type": "http.response.body", "body": chunk, "more_body": True})
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            return False
        except (aiohttp.ClientError, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and error.args != (_LOST,):
                raise
            lost = encode(failure(INTERNAL_ERROR, _LOST, id=id))
            if not is_streaming:
                await http.respond(502 if id is None else 200, lost)
                return True
            rest = b"" if id is None else b"\n\nevent: message\ndata: %b\n\n" % lost
        await http.send({"type": "http.response.body", "body": rest})
        return True

    def _request(self, replica: str, address: str, http: Http) -> "aiohttp.client._RequestContextManager":
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_WAIT),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        headers = {
            name.decode(): value.decode(errors="replace")
            for name, value in http.headers.items()
            if name not in _OF_THE_CONNECTION and name != b"content-length"
        }
        headers[_HEADER.decode()] = _PASSED_ON if self._members.has_left else self._pass_for(replica)
        query = http.scope["query_string"].decode("latin-1")
        url = URL(f"http://{address}{quote(http.scope['path'])}?{query}", encoded=True)
        return self._session.request(
            http.scope["method"], url, headers=headers, data=http.content, allow_redirects=False
        )


async def _leaves(http: Http) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
