"""An HTTP server's address, and what the three HTTP transports share."""

import asyncio
import os
import ssl
import urllib.request
from collections.abc import Coroutine, Mapping
from typing import Any

import aiohttp
from yarl import URL

from erabridge import __version__, log
from erabridge.background import spawn
from erabridge.limits import Limits
from erabridge.options import StartError
from erabridge.redaction import keep_secret, origin_of, redacted
from erabridge.upstream.events import TooLongError
from erabridge.upstream.link import Link, Outage, OutageError, Refusal, outage
from erabridge_adapters.messages import INTERNAL_ERROR, Message, RequestId, RpcError, failure
from erabridge_adapters.parsing import parse_from_server

BROKEN = (aiohttp.ClientError, OSError)
JSON_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
STREAM_HEADERS = {"Accept": "text/event-stream"}

_REDIRECTS = (301, 302, 307, 308)
_MOST_REDIRECTS = 5
_REFUSING = (400, 404, 405, 406, 410, 415, 422)
_CONNECT_WAIT = 15
# Under the five seconds after which Node and uvicorn close a connection: a POST that loses that race cannot be resent.
_KEEP_ALIVE = 4


class Endpoint:
    def __init__(self, url: str, headers: Mapping[str, str], limits: Limits) -> None:
        try:
            given = URL(url)
        except ValueError:
            given = URL()
        if not given.host:
            raise StartError("the server's URL has no valid host and port")
        self.url = given.with_user(None).with_fragment(None)
        self.name = origin_of(url)
        self.limits = limits
        self._headers = {"User-Agent": f"erabridge/{__version__}", **headers}
        for secret in (given.password or "", *given.query.values()):
            keep_secret(secret)
        if (login := aiohttp.BasicAuth.from_url(given)) and "authorization" not in map(str.lower, headers):
            self._headers["Authorization"] = keep_secret(login.encode())
        self._client: aiohttp.ClientSession | None = None

    async def request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None = None
    ) -> aiohttp.ClientResponse:
        """The response, with its body unread. Redirects are followed within the server's origin only."""
        client = self._client or self._open()
        for _ in range(_MOST_REDIRECTS):
            response = await client.request(method, url, data=body, headers=headers, allow_redirects=False)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.release()
            target = self.within_origin(url, response.headers["Location"], "redirects to")
            if url == self.url and target.path.rstrip("/") == url.path.rstrip("/"):
                self.url = target
            url = target
        raise OutageError(f"The server at {self.name} redirects in a loop")

    def within_origin(self, base: URL, reference: str, verb: str) -> URL:
        """Headers may hold credentials, so they go to no other origin."""
        try:
            target = base.join(URL(reference))
        except ValueError:
            raise OutageError(f"The server at {self.name} {verb} an invalid URL") from None
        if (target.scheme, target.host, target.port) != (base.scheme, base.host, base.port):
            elsewhere = origin_of(str(target))
            raise OutageError(f"The server at {self.name} {verb} {elsewhere}; if you trust it, give erabridge that URL")
        return target

    def explain(self, error: BaseException) -> str:
        """Why a request failed, without the URLs and headers that aiohttp's own messages may hold."""
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = getattr(error.certificate_error, "verify_message", "it is not trusted")
            return f"The certificate of {self.name} was not accepted: {cause}"
        if isinstance(error, aiohttp.ClientConnectorError):
            failed = error.os_error
            from_system = (failed.errno or 0) > 0 and not isinstance(failed, ssl.SSLError)
            cause = os.strerror(failed.errno or 0) if from_system else failed.strerror or type(failed).__name__
            return f"Cannot connect to {self.name}: {cause}"
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return f"Cannot connect to {self.name}: no answer in {_CONNECT_WAIT} s"
        return f"The connection to {self.name} broke ({type(error).__name__})"

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    def _open(self) -> aiohttp.ClientSession:
        # trust_env would look up the proxy and .netrc again, in a thread, for each request.
        direct = urllib.request.proxy_bypass(self.url.host_port_subcomponent or "")
        proxy = None if direct else urllib.request.getproxies().get(self.url.scheme)
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_WAIT),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=self._headers,
            proxy=proxy if proxy is None or "://" in proxy else f"http://{proxy}",
        )
        return self._client


class HttpLink(Link):
    """Each message is a POST, in a task of its own."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._limits = endpoint.limits
        self._unanswered: dict[RequestId, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sending: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()

    def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        work = self._post_safely(message, headers)
        if message.method and message.id is not None:
            self._unanswered[message.id] = self._loop.create_task(work)
        else:
            self._sending.add(task := self._start(work))
            task.add_done_callback(self._sending.discard)

    async def flush(self) -> None:
        if self._sending:
            await asyncio.wait(self._sending)

    def abandon(self, id: RequestId) -> None:
        if task := self._unanswered.pop(id, None):
            task.cancel()

    async def close(self) -> None:
        tasks = [*self._tasks, *self._unanswered.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.receiver.lost("The connection to the server was closed")

    async def _post(self, message: Message, headers: Mapping[str, str] | None) -> None:
        raise NotImplementedError

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _post_safely(self, message: Message, headers: Mapping[str, str] | None) -> None:
        id = message.id if message.method else None
        try:
            await self._post(message, headers)
            return
        except BROKEN as error:
            reply: Message = outage(self._endpoint.explain(error))
        except TooLongError:
            reply = self._limits.reached("message_size").reply
        except RpcError as error:
            reply = error.reply
        except Exception as error:
            log.defect(error)
            reply = outage("erabridge failed on this request; its log has the cause")
        finally:
            if id is not None:
                self._unanswered.pop(id, None)
        if id is None:
            log.warning("the server did not take a message", method=message.method or "a reply", reason=reply.complaint)
        else:
            self.receiver.received(type(reply)("2.0", id, error=reply.error), id)

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        parts, size = [], 0
        while not response.content.at_eof():
            parts.append(await response.content.readany())
            size += len(parts[-1])
            if size > self._limits.message_size:
                raise TooLongError
        return b"".join(parts)

    async def _rejection(self, response: aiohttp.ClientResponse) -> RpcError:
        """The error for a status other than success, in the server's own words if they are JSON-RPC."""
        words = f"The server at {self._endpoint.name} answered HTTP {response.status} {response.reason or ''}".strip()
        if response.status in (401, 403):
            return OutageError(f"{words}: it wants credentials that it accepts")
        body = await self._read_body(response)
        try:
            error = parse_from_server(body)[0].error
        except RpcError:
            error = None
        if error is None and response.content_type == "text/plain":
            words += f": {redacted(body[:200].decode(errors='replace'))}"
        rejection = RpcError(INTERNAL_ERROR, words)
        kind = Refusal if response.status in _REFUSING else Outage
        rejection.reply = kind("2.0", error=error or failure(INTERNAL_ERROR, words).error)
        return rejection
