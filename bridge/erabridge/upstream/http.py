"""An HTTP server's address, and what the three HTTP transports share."""

import asyncio
import os
import ssl
import urllib.request
from collections.abc import Awaitable, Coroutine, Mapping
from typing import Any

import aiohttp
from yarl import URL

from erabridge import log
from erabridge.addresses import is_loopback
from erabridge.background import spawn
from erabridge.calls import Caller
from erabridge.limits import Limits
from erabridge.options import StartError
from erabridge.redaction import keep_secret, origin_of, redacted
from erabridge.upstream.events import TooLongError
from erabridge.upstream.link import Link, Outage, OutageError, Refusal, UnauthorizedError, outage
from erabridge.upstream.oauth.login import Login
from erabridge.version import VERSION
from erabridge_adapters.messages import INTERNAL_ERROR, Message, RequestId, RpcError, failure
from erabridge_adapters.parsing import parse_from_server

BROKEN = (aiohttp.ClientError, OSError)
JSON_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
STREAM_HEADERS = {"Accept": "text/event-stream"}

_REDIRECTS = (301, 302, 307, 308)
_MOST_REDIRECTS, _MOST_LOGINS = 5, 2
_REFUSING = (400, 404, 405, 406, 410, 415, 422)
_CONNECT_WAIT = 15
# Under the five seconds after which Node and uvicorn close a connection: a POST that loses that race cannot be resent.
_KEEP_ALIVE = 4


def endpoint_url(url: str) -> URL:
    """A server's URL, without the login that it may hold."""
    try:
        given = URL(url)
    except ValueError:
        given = URL()
    if not given.host:
        raise StartError("the server's URL has no valid host and port")
    for secret in (given.password or "", *given.query.values()):
        keep_secret(secret)
    return given.with_user(None).with_fragment(None)


def proxy_for(url: URL) -> str | None:
    if is_loopback(url.raw_host or "") or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


async def read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    parts, size = [], 0
    while not response.content.at_eof():
        parts.append(await response.content.readany())
        size += len(parts[-1])
        if size > limit:
            raise TooLongError
    return b"".join(parts)


def challenge_of(response: aiohttp.ClientResponse) -> str | None:
    return ", ".join(response.headers.getall("WWW-Authenticate", ())) or None


def explain(error: BaseException, name: str) -> str:
    """Why a request failed, without the URLs and headers that aiohttp's own messages may hold."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "it is not trusted")
        return f"The certificate of {name} was not accepted: {cause}"
    if isinstance(error, aiohttp.ClientConnectorError):
        failed = error.os_error
        from_system = (failed.errno or 0) > 0 and not isinstance(failed, ssl.SSLError)
        cause = os.strerror(failed.errno or 0) if from_system else failed.strerror or type(failed).__name__
        return f"Cannot connect to {name}: {cause}"
    if isinstance(error, TimeoutError):
        return f"Cannot connect to {name}: it did not answer in time"
    return f"The connection to {name} broke ({type(error).__name__})"


class Endpoint:
    def __init__(self, url: str, headers: Mapping[str, str], limits: Limits) -> None:
        self.url = endpoint_url(url)
        self.name = origin_of(url)
        self.limits = limits
        self.headers = dict(headers)
        if (basic := aiohttp.BasicAuth.from_url(URL(url))) and not self.has_authorization:
            self.headers["Authorization"] = keep_secret(basic.encode())
        self.passes_challenges = False
        self.login: Login | None = None
        self._client: aiohttp.ClientSession | None = None

    @property
    def has_authorization(self) -> bool:
        return "authorization" in map(str.lower, self.headers)

    async def request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None = None, *, logs_in: bool = False
    ) -> aiohttp.ClientResponse:
        """The response, with its body unread. Redirects are followed within the server's origin only."""
        client, login, logins = self._client or self._open(), self.login, 0
        for _ in range(_MOST_REDIRECTS + _MOST_LOGINS):
            authorization = None if login is None or login.grant is None else login.authorization
            sent = headers if authorization is None else {**headers, "Authorization": authorization}
            response = await client.request(method, url, data=body, headers=sent, allow_redirects=False)
            if response.status < 300:
                return response
            if response.status in _REDIRECTS and "Location" in response.headers:
                response.release()
                url = self._redirected(url, response.headers["Location"])
            elif response.status in (401, 403) and login is not None and logs_in and logins < _MOST_LOGINS:
                response.release()
                if not await login.recover(response.status, challenge_of(response) or "", authorization, logins):
                    return response
                logins += 1
            else:
                return response
        raise OutageError(f"The server at {self.name} redirects in a loop")

    def _redirected(self, url: URL, location: str) -> URL:
        target = self.within_origin(url, location, "redirects to")
        if url == self.url and target.path.rstrip("/") == url.path.rstrip("/"):
            self.url = target
        return target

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

    async def close(self) -> None:
        if self.login is not None:
            self.login.close()
        if self._client is not None:
            await self._client.close()

    def _open(self) -> aiohttp.ClientSession:
        # trust_env would look up the proxy and .netrc again, in a thread, for each request.
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_WAIT),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"erabridge/{VERSION}", **self.headers},
            proxy=proxy_for(self.url),
        )
        return self._client


class HttpLink(Link):
    """Each message is a POST, in a task of its own."""

    def __init__(self, endpoint: Endpoint, caller: Caller) -> None:
        self._endpoint, self._credential = endpoint, caller.credential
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
            reply: Message = outage(explain(error, self._endpoint.name))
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

    def _request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None = None, *, logs_in: bool = True
    ) -> Awaitable[aiohttp.ClientResponse]:
        if self._credential is not None:
            headers = {**headers, "Authorization": self._credential}
        return self._endpoint.request(method, url, headers, body, logs_in=logs_in)

    def _read_body(self, response: aiohttp.ClientResponse) -> Awaitable[bytes]:
        return read_at_most(response, self._limits.message_size)

    async def _rejection(self, response: aiohttp.ClientResponse) -> RpcError:
        """The error for a status other than success, in the server's own words if they are JSON-RPC."""
        words = f"The server at {self._endpoint.name} answered HTTP {response.status} {response.reason or ''}".strip()
        if response.status in (401, 403):
            passed_on = (response.status, challenge_of(response)) if self._endpoint.passes_challenges else ()
            return UnauthorizedError(f"{words}: it wants credentials that it accepts", *passed_on)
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
