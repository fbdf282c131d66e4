"""The specification's MUSTs that no other test holds the bridge to. Each test names its revision and page."""

import asyncio
import json
import re
from datetime import datetime

import pytest
from aiohttp import web

from erabridge_adapters.era import questions
from erabridge_adapters.messages import request
from erabridge_compat.client import text_of
from erabridge_compat.protocol import TASKS, rpc
from harness import (
    LOG_LEVEL,
    MODERN,
    NEWEST_LEGACY,
    WITH_TASKS,
    command,
    eventually,
    json_of,
    oblige,
    reaches,
    scripted,
    started,
    task_of,
)
from test_http_faults import site
from test_login import BROWSER, Protected
from test_notifications import listen
from test_tasks import RELATED, code_of

CANCELLED, PROGRESS = "notifications/cancelled", "notifications/progress"
BOTH_ERAS = pytest.mark.parametrize("server", [NEWEST_LEGACY, MODERN])


async def modern_server(lab, results):
    """A modern HTTP server whose results are the test's: its URL, and the requests that it got with their headers."""
    seen = []

    async def handler(request):
        message = await request.json()
        if message["method"] == "initialize":
            error = {"code": -32022, "message": "Modern only", "data": {"supported": [MODERN]}}
            return web.json_response(rpc(id=message["id"], error=error), status=400)
        if message["method"] == "server/discover":
            result = {"supportedVersions": [MODERN], "capabilities": {"tools": {}, "prompts": {}}}
        else:
            seen.append((message, request.headers))
            result = results(message["method"], message["params"])
        hints = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        return web.json_response(rpc(id=message["id"], result=hints | result))

    return await site(lab, handler) + "/mcp", seen


def tool_with_header(name, header):
    return {"name": name, "inputSchema": {"type": "object", "properties": {"a": {"type": "string", **header}}}}


@BOTH_ERAS
async def test_a_posted_cancel_names_no_request_of_the_bridges(lab, server):
    """2026-07-28 basic/patterns/cancellation: a cancel references only a request that its sender issued."""
    client, mock = await lab.pair(MODERN, server)
    await started(client, "wait", seconds=60)
    other, [running] = await lab.client(lab.url, MODERN), mock.received("tools/call")
    await other.send(rpc(method=CANCELLED, params={"requestId": running["id"]}))
    await other.call("echo")
    assert (mock.received(CANCELLED), mock.events("cancelled")) == ([], [])


@BOTH_ERAS
async def test_a_cancelled_request_is_heard_of_no_more(lab, server):
    """2026-07-28 basic/transports/stdio, and the races of basic/patterns/cancellation."""
    client = await lab.run(mock := await lab.mock(server, "http"), MODERN)
    call = await started(client, "wait", seconds=60, steps=6000)
    for id in (call.id, call.id, "unknown"):
        await client.send(rpc(method=CANCELLED, params={"requestId": id}))
    await eventually(lambda: mock.events("cancelled"))
    await (marker := client.start("tools/list"))
    await (last := client.start("tools/call", {"name": "wait"}))
    replies = [message.get("id") for message in client.received]
    assert (replies[replies.index(marker.id) :], call.id in replies) == ([marker.id, last.id], False)
    assert len(mock.received(CANCELLED)) == (0 if server == MODERN else 1)


async def test_initialize_is_never_cancelled(lab):
    """2025-11-25 basic/utilities/cancellation."""
    methods, gate = [], asyncio.Event()

    async def handler(request):
        message = await request.json() if request.method == "POST" else {}
        methods.append(message.get("method"))
        if message.get("method") != "initialize":
            return web.Response(status=202 if message else 405)
        await gate.wait()
        greeting = {"protocolVersion": NEWEST_LEGACY, "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
        return web.json_response(rpc(id=message["id"], result=greeting))

    client = await lab.run(await site(lab, handler) + "/mcp", MODERN, "--upstream-revision", NEWEST_LEGACY)
    first = client.start("server/discover")
    await eventually(lambda: methods)
    await client.cancel(first)
    await client.start_message(rpc(id="after the cancel", method="tools/list"))
    gate.set()
    await client.request("server/discover")
    assert CANCELLED not in methods


async def test_a_listen_that_dies_with_its_server_is_cancelled_on_stdio(lab):
    """2026-07-28 basic/patterns/cancellation: a server that tears a subscription down says so."""
    client = await lab.run(await lab.mock(MODERN), MODERN)
    stream, _ = await listen(client, toolsListChanged=True)
    await client.start("tools/call", {"name": "crash"})
    await stream
    await client.request("tools/list")
    assert [each["requestId"] for each in client.heard(CANCELLED)] == [stream.id]


async def test_progress_stops_with_the_reply_and_names_no_other_token(lab):
    """2026-07-28 basic/patterns/progress."""
    client = await lab.run(scripted(), MODERN)
    late = '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":%s,"progress":1}}\n'
    parts = [late % '"stray"' + '{"jsonrpc":"2.0","id":ID,"result":{"content":[]}}\n' + late % "ID"]
    await started(client, "raw", parts=parts)
    await client.call("other", seconds=0.05)
    assert [each["progress"] for each in client.heard(PROGRESS)] == [0]


@pytest.mark.parametrize("revision", [NEWEST_LEGACY, MODERN])
async def test_a_notification_gets_202_and_no_body(lab, revision):
    """2026-07-28 basic/transports/streamable-http, and 2025-11-25 basic/transports."""
    client, _ = await lab.pair(revision, MODERN, "http")
    delivery = await client.send(rpc(method="notifications/com.example/news"))
    assert (delivery.status, delivery.text) == (202, "")


async def test_every_request_of_a_session_is_refused_for_an_unknown_version(lab):
    """2025-11-25 basic/transports: the protocol version header, and the characters of a session id."""
    client, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http")
    assert re.fullmatch(r"[!-~]{32,}", client.wire.headers["Mcp-Session-Id"])
    for method in ("GET", "DELETE"):
        async with client.wire.request(method, lab.url, {"MCP-Protocol-Version": "1999-01-01"}) as response:
            assert response.status == 400, method
    assert await client.request("ping") == {}


async def test_a_message_takes_one_stream_and_no_reply_takes_the_standing_one(lab):
    """2025-11-25 basic/transports: multiple connections, and listening for messages."""
    client, _ = await lab.pair(NEWEST_LEGACY, NEWEST_LEGACY, "http")
    left = await started(client, "wait", seconds=0.1)
    left.sending.cancel()
    await client.wire.stand_by()
    await started(client, "wait", seconds=60)
    await client.call("change_lists")
    await client.wait_for("notifications/resources/list_changed")
    await client.call("wait", seconds=0.2)
    assert len(client.heard("notifications/tools/list_changed")) == 1
    assert left.id not in [message.get("id") for message in client.received]


async def test_a_retry_echoes_just_the_state_that_it_was_given(lab):
    """2026-07-28 basic/patterns/mrtr: the client's requirements."""
    roots = {"inputRequests": {"where": {"method": "roots/list"}}}
    rounds = iter([{**roots, "requestState": ' {"é": 1.0} '}, {"requestState": ""}, roots])

    def results(method, params):
        interim = next(rounds, None) if params["name"] == "asks" else None
        return {"resultType": "input_required", **interim} if interim else {"messages": []}

    async def answer(question):
        await client.request("prompts/get", {"name": "beside"})
        return oblige(question)

    url, seen = await modern_server(lab, results)
    client = await lab.client(await lab.bridge(url), NEWEST_LEGACY, asks=True, answer=answer)
    await client.request("prompts/get", {"name": "asks"})
    sent = [message["params"] for message, _ in seen]
    assert [(each["name"], each.get("requestState"), list(each.get("inputResponses", ()))) for each in sent] == [
        ("asks", None, []),
        ("beside", None, []),
        ("asks", ' {"é": 1.0} ', ["where"]),
        ("asks", "", []),
        ("beside", None, []),
        ("asks", None, ["where"]),
    ]
    assert len({message["id"] for message, _ in seen}) == len(seen)


@pytest.mark.parametrize("revision", [NEWEST_LEGACY, MODERN])
async def test_a_tool_with_an_invalid_header_is_hidden_and_an_empty_cursor_crosses(lab, revision):
    """2026-07-28 server/tools, and server/utilities/pagination."""
    tools = [tool_with_header("bad", {"x-mcp-header": "a b"}), tool_with_header("good", {"x-mcp-header": "A"})]
    url, seen = await modern_server(lab, lambda method, params: {"tools": tools, "nextCursor": ""})
    client = await lab.client(await lab.bridge(url), revision)
    page = await client.request("tools/list", {"cursor": ""})
    assert ([tool["name"] for tool in page["tools"]], page["nextCursor"]) == (["good"], "")
    assert seen[0][0]["params"]["cursor"] == ""


@pytest.mark.parametrize(
    ("capabilities", "kind", "lacking"),
    [
        ({"elicitation": {}}, "url", {"elicitation": {"url": {}}}),
        ({"elicitation": {"url": {}}}, "form", {"elicitation": {"form": {}}}),
        ({"sampling": {}}, "sampling-tools", {"sampling": {"tools": {}}}),
    ],
)
async def test_a_mode_that_was_not_declared_is_not_asked_for(lab, capabilities, kind, lacking):
    """2026-07-28 client/elicitation and client/sampling, and the same pages of 2025-11-25."""
    client, _ = await lab.pair(MODERN, NEWEST_LEGACY, "http", capabilities=capabilities)
    call = client.start("tools/call", {"name": "ask", "arguments": {"kinds": kind}})
    assert ((await call)["error"]["data"]["requiredCapabilities"], call.delivery.status) == (lacking, 400)
    legacy, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http", capabilities=capabilities)
    assert await code_of(legacy.call("ask", kinds=kind)) == -32603
    assert [message for message in legacy.received if "method" in message] == []


async def test_a_legacy_server_is_asked_only_for_what_it_declared(lab):
    """2025-11-25 basic/lifecycle, and basic/utilities/tasks: no task without `tasks.requests.tools.call`."""
    tool = {**tool_with_header("slow", {}), "execution": {"taskSupport": "required"}}
    url = await lab.bridge(scripted(record=(record := lab.folder / "record"), tools=[tool]))
    client = await lab.client(url, MODERN, capabilities=WITH_TASKS)
    assert (await listen(client, toolsListChanged=True, resourceSubscriptions=["a://b"]))[1] == {}
    await client.request("tools/call", {"name": "slow", "task": {}, "_meta": {LOG_LEVEL: "debug"}})
    sent = {message["method"]: message.get("params") for message in map(json.loads, record.read_text().splitlines())}
    assert (sent["tools/call"], sent.keys() & {"logging/setLevel", "resources/subscribe"}) == ({"name": "slow"}, set())


async def test_a_task_that_was_not_offered_is_ignored(lab):
    """2025-11-25 basic/utilities/tasks: a receiver without the capability processes the request normally."""
    client, _ = await lab.pair(NEWEST_LEGACY, "2025-06-18", "http", sharing="single")
    assert "tasks" not in client.greeting["capabilities"]
    assert text_of(await client.request("tools/call", {"name": "count", "task": {}})) == "1"


async def test_an_experimental_task_keeps_its_error_its_end_and_its_own_id(lab):
    """2025-11-25 basic/utilities/tasks: result retrieval, cancellation, metadata and errors."""
    client, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http")
    failing, slow = await task_of(client, "job", code=1234), await task_of(client, "job", seconds=60)
    plain = await client.start("tools/call", {"name": "fail", "arguments": {"code": 1234}})
    assert (await client.start("tasks/result", failing))["error"] == plain["error"]
    assert (await client.request("tasks/cancel", {**slow, "_meta": {RELATED: failing}}))["status"] == "cancelled"
    view = await client.request("tasks/get", {**slow, "_meta": {RELATED: failing}})
    assert (view["taskId"], view["status"]) == (slow["taskId"], "cancelled")
    assert datetime.fromisoformat(view["createdAt"]) <= datetime.fromisoformat(view["lastUpdatedAt"])
    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        assert await code_of(client.request(method, {"taskId": "unknown"})) == -32602


async def test_all_that_belongs_to_an_experimental_task_names_it(lab):
    """2025-11-25 basic/utilities/tasks (related-task), and basic/utilities/progress (the first token stays)."""
    client, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http", asks=True)
    client.answer = lambda question: asyncio.Future()
    call = {"name": "ask", "arguments": {"after": 0.01}, "task": {}, "_meta": {"progressToken": "first"}}
    task = {"taskId": (await client.request("tools/call", call))["task"]["taskId"]}
    client.start("tasks/result", task)
    await client.wait_for("elicitation/create")
    await client.request("tasks/cancel", task)
    [withdrawal], [progress] = await client.wait_for(CANCELLED), await client.wait_for(PROGRESS)
    assert (progress["progressToken"], progress["_meta"]) == ("first", {RELATED: task})
    assert withdrawal.get("_meta") == {RELATED: task}


@BOTH_ERAS
async def test_a_client_without_the_extension_gets_32021_for_tasks(lab, server):
    """The tasks extension: error handling."""
    owner, _ = await lab.pair(MODERN, server, "http", capabilities=WITH_TASKS)
    task, client = await task_of(owner, "job", seconds=60), await lab.client(lab.url, MODERN)
    for method, params in (
        ("tasks/get", task),
        ("tasks/cancel", task),
        ("tasks/update", {**task, "inputResponses": {}}),
        ("subscriptions/listen", {"notifications": {"taskIds": [task["taskId"]]}}),
    ):
        error = (await (request := client.start(method, params)))["error"]
        assert (request.delivery.status, error["code"]) == (400, -32021)
        assert error["data"]["requiredCapabilities"] == {"extensions": {TASKS: {}}}


@BOTH_ERAS
async def test_a_tasks_keys_are_never_reused_and_its_listener_gets_no_progress(lab, server):
    """The tasks extension: `inputRequests`, and task status notifications."""
    client, _ = await lab.pair(MODERN, server, "http", capabilities=WITH_TASKS, task_after=0.05)
    arguments, meta = {"rounds": 2, "after": 0.2}, {"progressToken": 1, LOG_LEVEL: "debug"}
    made = await client.request("tools/call", {"name": "ask", "arguments": arguments, "_meta": meta})
    task, keys = {"taskId": made["taskId"]}, set()
    stream, _ = await listen(client, taskIds=[made["taskId"]])
    for _ in range(2):
        [(key, question)] = (await reaches(client, task, "input_required"))["inputRequests"].items()
        await client.request("tasks/update", {**task, "inputResponses": {key: oblige(question)}})
        keys.add(key)
    assert (len(keys), len(json_of((await reaches(client, task, "completed"))["result"]))) == (2, 2)
    assert {message["method"] for message in stream.delivery.messages[1:]} == {"notifications/tasks"}


class Misdescribed(Protected):
    """Its issuer is at `path`, and its metadata is changed by `edit`."""

    def __init__(self, path, edit):
        super().__init__()
        self.path, self.edit = path, edit

    async def handle(self, request, handler):
        if request.path == "/.well-known/oauth-protected-resource":
            return web.json_response(
                {
                    "resource": self.origin,
                    "authorization_servers": [self.origin + self.path],
                    "scopes_supported": ["read"],
                }
            )
        if request.path == "/.well-known/oauth-authorization-server" + self.path:
            usual = await super().handle(request.clone(rel_url="/.well-known/oauth-authorization-server"), handler)
            return web.json_response(self.edit(json.loads(usual.text)))
        return await super().handle(request, handler)


@pytest.mark.parametrize(
    ("path", "edit", "flags", "words"),
    [
        ("", lambda usual: usual | {"code_challenge_methods_supported": ["plain"]}, [], "PKCE"),
        ("", lambda usual: {key: usual[key] for key in usual if not key.startswith("code_")}, [], "PKCE"),
        ("/tenant", lambda usual: usual | {"issuer": usual["issuer"] + "/tenant/"}, [], "another issuer"),
        (
            "",
            lambda usual: usual | {"client_id_metadata_document_supported": True},
            ["--client-metadata-url", "https://127.0.0.1"],
            "HTTPS URL with a path",
        ),
    ],
    ids=["plain", "no PKCE", "issuer", "client id"],
)
async def test_a_login_stops_before_the_user_is_asked(lab, path, edit, flags, words):
    """2026-07-28 basic/authorization: security-considerations, authorization-server-discovery, client-registration."""
    server = await Misdescribed(path, edit).start(lab)
    status, _, said = await command("login", *flags, server.url, env=BROWSER)
    assert (status != 0, words in " ".join(said.split()), server.log) == (True, True, []), said


async def test_an_empty_cursor_does_not_end_the_bridges_own_listing(lab):
    """2026-07-28 server/utilities/pagination."""

    def results(method, params):
        if method == "tools/call":
            return {"content": []}
        late = [tool_with_header("late", {"x-mcp-header": "A"})]
        return {"tools": late} if "cursor" in params else {"tools": [], "nextCursor": ""}

    url, seen = await modern_server(lab, results)
    await (await lab.client(await lab.bridge(url), NEWEST_LEGACY)).call("late", a="b")
    assert seen[-1][1].get("Mcp-Param-A") == "b"


@pytest.mark.parametrize("task", [{}, {"task": {}}], ids=["call", "task"])
async def test_progress_rises_though_each_round_counts_anew(lab, task):
    """2025-11-25 basic/utilities/progress."""
    client, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http", asks=True)
    call = {"name": "ask", "arguments": {"rounds": 2}, "_meta": {"progressToken": 1}}
    result = await client.request("tools/call", call | task)
    if task:
        await client.request("tasks/result", {"taskId": result["task"]["taskId"]})
    assert [each["progress"] for each in await client.wait_for(PROGRESS, 2)] == [0, 1]


async def test_a_task_is_no_reply_to_a_prompt(lab):
    """The tasks extension: capability negotiation."""
    task = {"taskId": "t", "status": "completed", "result": {"messages": []}}
    url, seen = await modern_server(lab, lambda method, params: {"resultType": "task", **task})
    client = await lab.client(await lab.bridge(url), NEWEST_LEGACY)
    assert await code_of(client.request("prompts/get", {"name": "p"})) == -32603
    assert [message["method"] for message, _ in seen] == ["prompts/get"]


@pytest.mark.parametrize(("mode", "code"), [({"form": {}}, -32602), (None, -32601)])
def test_an_undeclared_elicitation_mode_is_invalid_params(mode, code):
    """2025-11-25 client/elicitation, error handling."""
    question = request("elicitation/create", {"mode": "url", "message": "", "url": "https://example.com"})
    assert questions.refusal(question, {"elicitation": mode}).code == code
