"""Logging in to a server."""

import asyncio
import json
import re
import secrets
import shlex
import socket
import stat
import subprocess
import sys
import urllib.request
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import mcp
import pytest
from aiohttp import web
from mcp.client.auth import OAuthClientProvider
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from yarl import URL

import outside
from erabridge.upstream.oauth import web as oauth_web
from erabridge_compat.mock.http import MockHttp
from erabridge_compat.mock.server import MockServer
from harness import ERABRIDGE, MODERN, NEWEST_LEGACY, command, free_port, json_of
from peers import browser
from test_official_peers import scored

BROWSER = {"BROWSER": shlex.join([sys.executable, browser.__file__]) + " %s"}
MARKER = "hunter2"


class Protected:
    """A server and its issuer, whose refresh tokens are good for one use. The tool `count` needs a wider scope."""

    def __init__(self):
        self.access, self.refresh, self.codes, self.log = {}, {}, {}, []

    async def start(self, lab, revision=NEWEST_LEGACY):
        mock = MockHttp(MockServer(revision))
        mock.app.middlewares.append(web.middleware(lambda request, handler: self.handle(request, handler)))
        self.url = await lab.stack.enter_async_context(mock.serving())
        self.origin = self.url.removesuffix("/mcp")
        return self

    async def handle(self, request, handler):
        if request.path == "/.well-known/oauth-protected-resource":
            return web.json_response(
                {"resource": self.origin, "authorization_servers": [self.origin], "scopes_supported": ["read"]}
            )
        if request.path == "/.well-known/oauth-authorization-server":
            endpoints = {
                f"{name}_endpoint": f"{self.origin}/{name}" for name in ("authorization", "token", "registration")
            }
            return web.json_response({"issuer": self.origin, "code_challenge_methods_supported": ["S256"], **endpoints})
        if request.path == "/registration":
            return web.json_response({"client_id": "c", "client_secret": f"{MARKER}-registered"}, status=201)
        if request.path == "/authorization":
            self.log.append(("consent", request.query["scope"]))
            self.codes[code := f"{MARKER}-{secrets.token_hex()}"] = request.query["scope"]
            raise web.HTTPFound(URL(request.query["redirect_uri"]).with_query(code=code, state=request.query["state"]))
        if request.path == "/token":
            return await self.token(await request.post())
        scope = self.access.get(request.headers.get("Authorization", "")[7:])
        if request.path == "/mcp" and scope is None:
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="x", Bearer error=invalid_token'})
        if b'"count"' in await request.read() and "write" not in scope:
            return web.Response(
                status=403, headers={"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="write"'}
            )
        return await handler(request)

    async def token(self, form):
        self.log.append((form["grant_type"], form["resource"]))
        scope = (
            self.codes.pop(form.get("code"), None)
            or self.refresh.pop(form.get("refresh_token"), None)
            or form.get("scope")
        )
        if scope is None or form["resource"] != self.origin:
            return web.json_response({"error": "invalid_grant"}, status=400)
        access, refresh = (f"{MARKER}-{secrets.token_hex()}" for _ in range(2))
        self.access[access] = self.refresh[refresh] = scope
        await asyncio.sleep(0.1)  # Long enough for other bridges to try the same refresh token.
        return web.json_response(
            {"access_token": access, "refresh_token": refresh, "token_type": "Bearer", "expires_in": 3600}
        )

    def events(self, kind):
        return [detail for name, detail in self.log if name == kind]


@pytest.mark.parametrize("revision", [NEWEST_LEGACY, MODERN])
async def test_a_401_opens_the_browser_and_the_waiting_request_goes_through(lab, tmp_path, revision):
    server = await Protected().start(lab, revision)
    client = await lab.run(server.url, NEWEST_LEGACY, "--trace", "--log-level", "debug", env=BROWSER)
    await client.call("inspect")
    assert json_of(await client.call("count")) == 1
    assert (server.events("consent"), server.events("authorization_code")) == (
        ["read", "read write"],
        [server.origin] * 2,
    )
    [saved] = (tmp_path / "state/logins").glob("*.json")
    assert (stat.S_IMODE(saved.stat().st_mode), json.loads(saved.read_text())["format"]) == (0o600, 1)
    await client.wire.close()
    assert MARKER not in "\n".join(client.wire.stderr)


async def test_three_bridges_refresh_one_rotating_token_once(lab):
    server = await Protected().start(lab)
    assert (await command("login", server.url, env=BROWSER))[:2] == (0, f"Logged in to {server.origin}.\n")
    clients = await asyncio.gather(*(lab.run(server.url, NEWEST_LEGACY, env=BROWSER) for _ in range(3)))
    server.access.clear()
    results = await asyncio.gather(*(client.call("echo", a=1) for client in clients for _ in range(3)))
    assert list(map(json_of, results)) == [{"a": 1}] * 9
    assert (len(server.events("refresh_token")), len(server.events("consent"))) == (1, 1)


async def test_serve_opens_no_browser_and_uses_a_login_made_later(lab):
    server = await Protected().start(lab)
    client = await lab.client((await lab.serve(server.url, env=BROWSER)).url, MODERN)
    assert "erabridge login" in (await client.start("tools/list"))["error"]["message"]
    assert server.events("consent") == []
    await command("login", server.url, env=BROWSER)
    while "error" in await client.start("tools/list"):
        await asyncio.sleep(0.1)
    assert (await command("logout", server.url))[1].startswith("Logged out")
    status, _, err = await command("probe", server.url)
    assert (status, "erabridge login" in err) == (2, True)


async def test_login_works_without_a_browser(lab):
    server = await Protected().start(lab)
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *ERABRIDGE, "login", "--no-browser", server.url, stdin=pipe, stderr=pipe
    )
    page = re.search(r"http\S+", (await process.stderr.readuntil(b"paste")).decode())[0]

    class Stops(urllib.request.HTTPRedirectHandler):
        def http_error_302(self, request, body, code, message, headers):
            return body

    redirect = await asyncio.to_thread(urllib.request.build_opener(Stops, urllib.request.ProxyHandler({})).open, page)
    process.stdin.write(f"http://127.0.0.1/callback?code=a&state=forged\n{redirect.headers['Location']}\n".encode())
    assert (await process.wait(), len(server.access)) == (0, 1)


async def test_a_taken_callback_port_is_replaced_or_named(lab):
    server = await Protected().start(lab)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = await command(
            "login", "--callback-port", (port := taken.getsockname()[1]), server.url, env=BROWSER
        )
        assert (status, f"port {port} is taken" in err) == (2, True)
    assert (await command("login", "--callback-port", port, server.url, env=BROWSER))[0] == 0
    server.access.clear(), server.refresh.clear()
    with socket.create_server(("127.0.0.1", port)):
        assert (await command("login", server.url, env=BROWSER))[0] == 0


async def test_client_credentials_need_no_user_and_the_secret_is_not_saved(lab, tmp_path):
    server = await Protected().start(lab)
    served = await lab.serve(
        server.url, "--client-id", "robot", "--client-credentials", env={"ERABRIDGE_CLIENT_SECRET": "given-secret"}
    )
    assert json_of(await (await lab.client(served.url, MODERN)).call("echo", a=1)) == {"a": 1}
    assert "given-secret" not in "".join(path.read_text() for path in (tmp_path / "state/logins").glob("*.json"))


async def test_what_login_format_1_stored_still_opens(tmp_path):
    """The sample is in the first release's format. It must never be regenerated."""
    from erabridge.upstream.oauth import grants

    (folder := tmp_path / "state/logins").mkdir(parents=True)
    (folder / "any.json").write_bytes((Path(__file__).parent / "stored/login-1.json").read_bytes())
    (folder / "newer.json").write_text('{"format": 2}')
    [grant] = grants.saved_for("https://mcp.example/mcp")
    assert (grant.issuer, grant.client.id, grant.refresh_token, grant.scopes) == (
        "https://issuer.example",
        "c",
        "sample-refresh",
        ["read"],
    )


@pytest.mark.parametrize(
    ("trusted", "supplied", "allowed"),
    [
        ("https://public.example", "https://other.example/a", True),
        ("https://private.example", "https://private.example/a", True),
        ("http://127.0.0.1:1", "http://localhost:2/a", True),
        *(
            ("https://public.example", f"https://{host}/a", False)
            for host in ("private.example", "both.example", "localhost", "127.0.0.1")
        ),
        *(
            ("https://public.example", f"https://{host}/a", False)
            for host in ("[::ffff:10.0.0.1]", "[fd00::1]", "100.64.0.1", "0.0.0.0")
        ),
        *(
            ("https://public.example", url, False)
            for url in ("http://other.example", "http://localhost", "file:///a", "javascript:a")
        ),
        ("https://both.example", "https://private.example", False),
        ("https://private.example", "https://localhost", False),
        ("http://127.0.0.1:1", "http://private.example", False),
        ("http://127.0.0.1:1", "https://link-local.example", False),
    ],
)
async def test_a_server_cannot_point_the_bridge_at_what_is_more_private_than_itself(
    monkeypatch, trusted, supplied, allowed
):
    """Only the check is run, with a stubbed resolver, so nothing is sent anywhere."""
    public, private = "93.184.216.34", "10.0.0.1"
    names = {
        "public": [public],
        "other": [public],
        "private": [private],
        "both": [public, private],
        "link-local": ["fe80::1"],
        "localhost": ["127.0.0.1"],
    }

    async def resolve(host):
        return names[host.removesuffix(".example")]

    monkeypatch.setattr(oauth_web, "resolve", resolve)
    web = oauth_web.Web(trusted)
    try:
        outcome = bool(await web.addresses_of(web.check(supplied)))
    except oauth_web.LoginError:
        outcome = False
    assert outcome == allowed


async def test_a_fetch_is_bounded_and_each_redirect_is_checked(lab):
    from test_http_faults import site

    async def handler(request):
        if request.path == "/away":
            raise web.HTTPFound("ftp://127.0.0.1/")
        return web.json_response({"padding": "x" * 2_000_000})

    base = await site(lab, handler)
    for path, words in (("/away", "not HTTPS"), ("/large", "more than")):
        with pytest.raises(oauth_web.LoginError, match=words):
            await oauth_web.Web(base).get_json(base + path)


class Memory:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


@pytest.mark.filterwarnings("ignore")
async def test_the_official_sdk_and_the_bridge_itself_log_in_through_a_real_issuer(lab):
    from test_http_faults import site

    outside.node(22)
    await lab.process(*outside.node_script("issuer.js", "oidc-provider@9"), port := free_port(), port=port)
    served = await lab.serve(await lab.mock(NEWEST_LEGACY), "--issuer", f"http://127.0.0.1:{port}", "--scope", "mcp")
    answer = {}

    async def visit(page):
        answer.update(parse_qsl(urlsplit(await asyncio.to_thread(browser.visit, page)).query))

    async def answered():
        return AuthorizationCodeResult(**answer)

    async def landing(request):
        return web.Response()

    metadata = OAuthClientMetadata(
        redirect_uris=[await site(lab, landing) + "/back"], token_endpoint_auth_method="none"
    )
    auth = OAuthClientProvider(served.url, metadata, Memory(), redirect_handler=visit, callback_handler=answered)
    async with mcp.Client(served.url, mode=MODERN, auth=auth) as client:
        assert (await client.call_tool("count")).content[0].text == "1"
    # Another client and another token, but the same user, so the same state.
    assert json_of(await (await lab.run(served.url, MODERN, env=BROWSER)).call("count")) == 2


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("revision", "count"), [(NEWEST_LEGACY, 18), (MODERN, 32)])
async def test_conformance_of_the_bridge_as_a_client(lab, revision, count):
    client = shlex.join([sys.executable, str(outside.PEERS / "conformance_client.py")])
    arguments = [
        "client",
        "--command",
        client,
        "--requirements",
        revision,
        "--timeout",
        "120000",
        "-o",
        lab.folder / "out",
    ]
    status, out, _ = await command(*arguments, program=outside.conformance())
    passed = set(re.findall(r"^✓ (\S+): ", out, re.MULTILINE))
    assert (len(scored(revision, "client")), scored(revision, "client") - passed, status) == (count, set(), 0)
    assert revision != MODERN or {"auth/client-credentials-basic", "auth/client-credentials-jwt"} <= passed


async def test_no_secret_is_found_where_it_does_not_belong(lab, tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"ada {MARKER}-caller-token-0123")
    env = {
        "ERABRIDGE_KEY": f"{MARKER}-key-" + "k" * 32,
        "FOR_HEADER": f"{MARKER}-header",
        "FOR_CLIENT": f"{MARKER}-client",
    }
    flags = [
        "--trace",
        "--log-level",
        "debug",
        "--tokens",
        tokens,
        "--audit",
        tmp_path / "audit",
        "--header",
        "X-Key: ${FOR_HEADER}",
    ]
    flags += [
        "--client-id",
        "robot",
        "--client-credentials",
        "--client-secret",
        "${FOR_CLIENT}",
        "--env",
        f"API_KEY={MARKER}-own",
    ]
    child = [
        "sh",
        "-c",
        'env >"$0"; echo "my key is $API_KEY" >&2; exec "$@"',
        tmp_path / "env",
        *(await lab.mock(NEWEST_LEGACY)).target,
    ]
    dead = f"http://user:{MARKER}-password@127.0.0.1:{free_port()}/{MARKER}-path?key={MARKER}-query"
    seen = []
    for server in (child, (await Protected().start(lab)).url, dead):
        served = await lab.serve(server, *flags, env=env)
        for token in (f"{MARKER}-caller-token-0123", f"{MARKER}-wrong-token-01234"):
            client = await lab.client(served.url, MODERN, headers={"Authorization": f"Bearer {token}"})
            await client.start("tools/call", {"name": "inspect"})
            seen.append([message for message in client.received if "error" in message])
        await served.stop()
        seen.append(served.log)
    assert "my key is [hidden]" in str(seen)
    assert MARKER not in str(seen) + (tmp_path / "audit").read_text()
    assert re.findall(f"{MARKER}.*", (tmp_path / "env").read_text()) == [f"{MARKER}-own"]
