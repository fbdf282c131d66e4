"""What the specification requires of the bridge as its server's client. `requirements.toml` gives the pages."""

import asyncio
import json

import pytest
from aiohttp import web

from erabridge_compat.client import text_of
from erabridge_compat.mock import features, http
from erabridge_compat.mock.server import MockServer
from erabridge_compat.protocol import PREFIX, TASKS, at, rpc
from harness import (
    ALL,
    MODERN,
    NEWEST_LEGACY,
    WITH_TASKS,
    eventually,
    headers_of_call,
    json_of,
    oblige,
    reaches,
    scripted,
    task_of,
)
from test_http_faults import legacy_server, site, stream
from test_notifications import TOOLS_CHANGED, listen
from test_questions import asking, retry, step
from test_requirements import CANCELLED, modern_server
from test_tasks import RELATED

COMPLETE = "notifications/elicitation/complete"


async def watched_server(lab, revision, sse=False):
    """A mock's URL, and the HTTP method, the headers and the message of each request that it gets."""
    mock, seen = http.MockHttp(MockServer(revision), sse=sse), []

    @web.middleware
    async def watch(request, handler):
        seen.append((request.method, request.headers, json.loads(await request.read() or "{}")))
        return await handler(request)

    mock.app.middlewares.append(watch)
    return await lab.stack.enter_async_context(mock.serving()), seen


async def test_a_legacy_session_opens_in_order_and_each_later_request_names_it(lab):
    url, seen = await watched_server(lab, ALL[2])
    client = await lab.run(url, NEWEST_LEGACY, "--trace", "--log-level", "debug", "--upstream-revision", ALL[2])
    await client.call("echo")
    await client.wire.close()
    posted = [message["method"] for verb, _, message in seen if verb == "POST"]
    assert posted == ["initialize", "notifications/initialized", "tools/call"]
    assert {verb for verb, _, _ in seen} == {"POST", "GET", "DELETE"}
    assert all("text/event-stream" in headers["Accept"] for verb, headers, _ in seen if verb != "DELETE")
    [(session, version)] = {(headers["Mcp-Session-Id"], headers["MCP-Protocol-Version"]) for _, headers, _ in seen[1:]}
    assert (version, session in str([client.received, client.wire.stderr])) == (ALL[2], False)


async def test_a_name_that_no_header_can_hold_is_encoded_and_no_read_is_cached(lab):
    url, seen = await watched_server(lab, MODERN)
    client = await lab.client(await lab.bridge(url), NEWEST_LEGACY)
    for _ in range(2):
        await client.request("resources/read", {"uri": "mock://items/é"})
    names = [headers["Mcp-Name"] for _, headers, message in seen if message["method"] == "resources/read"]
    assert names == ["=?base64?bW9jazovL2l0ZW1zL8Op?="] * 2


async def test_a_header_annotation_that_properties_do_not_reach_hides_its_tool(lab):
    inner = {"properties": {"a": {"type": "string", "x-mcp-header": "A"}}}
    schemas = {key: {key: [inner]} for key in ("oneOf", "anyOf", "allOf")}
    schemas |= {key: {key: inner} for key in ("not", "if", "then", "else")}
    schemas |= {"ref": {"$ref": "#/$defs/a", "$defs": {"a": inner}}, "nested": {"properties": {"b": inner}}}
    tools = [{"name": name, "inputSchema": {"type": "object", **schema}} for name, schema in schemas.items()]
    url, _ = await modern_server(lab, lambda method, params: {"tools": tools})
    client = await lab.client(await lab.bridge(url), NEWEST_LEGACY)
    assert [tool["name"] for tool in (await client.request("tools/list"))["tools"]] == ["nested"]


async def test_a_result_without_a_type_is_complete(lab):
    async def untyped(request, handler):
        reply = json.loads((response := await handler(request)).body)
        if "content" in reply.get("result", ()):
            del reply["result"]["resultType"]
        return web.json_response(reply, status=response.status)

    mock = http.MockHttp(MockServer(MODERN))
    mock.app.middlewares.append(web.middleware(untyped))
    client = await lab.client(await lab.bridge(await lab.stack.enter_async_context(mock.serving())), NEWEST_LEGACY)
    assert json_of(await client.call("count")) == 1


async def test_no_icon_and_no_page_of_a_question_is_fetched(lab):
    fetched = []

    async def serves(request):
        fetched.append(request.path)
        return web.Response()

    place = await site(lab, serves)
    page = {"method": "elicitation/create", "params": {"mode": "url", "message": "Open it", "url": place + "/page"}}

    def results(method, params):
        if method == "tools/list":
            return {"tools": [{"name": "t", "inputSchema": {"type": "object"}, "icons": [{"src": place + "/icon"}]}]}
        asking = {"resultType": "input_required", "inputRequests": {"page": page}}
        return {"content": []} if "inputResponses" in params else asking

    url, _ = await modern_server(lab, results)
    client = await lab.client(await lab.bridge(url), NEWEST_LEGACY, asks=True)
    await client.request("tools/list")
    await client.call("t")
    assert (client.heard("elicitation/create")[0]["url"], fetched) == (place + "/page", [])


@pytest.mark.parametrize(
    ("revision", "server", "sharing", "promised"),
    [
        (ALL[2], ALL[3], "caller", True),
        (ALL[2], ALL[3], "single", False),
        (MODERN, ALL[3], "caller", False),
    ],
)
async def test_changes_of_roots_are_promised_only_where_they_are_sent(lab, revision, server, sharing, promised):
    client, mock = await lab.pair(
        revision, server, "http", capabilities={"roots": {"listChanged": True}}, sharing=sharing
    )
    assert ("listChanged" in json_of(await client.call("inspect"))["hello"]["capabilities"]["roots"]) == promised
    if promised:
        await client.send(rpc(method="notifications/roots/list_changed"))
        await eventually(lambda: mock.received("notifications/roots/list_changed"))


async def test_a_legacy_clients_capabilities_go_with_each_modern_request(lab):
    client, mock = await lab.pair(NEWEST_LEGACY, MODERN, "http", asks=True)
    await client.call("ask", rounds=2)
    declared = [at(each, "params", "_meta", PREFIX + "clientCapabilities") for each in mock.received("tools/call")]
    assert declared == [{**client.capabilities, "extensions": {TASKS: {}}}] * 3


async def test_a_legacy_task_needs_no_status_news_and_its_answers_name_it(lab, monkeypatch):
    event = http._event
    monkeypatch.setattr(http, "_event", lambda message: b"" if "tasks/status" in str(message) else event(message))
    client, mock = await lab.pair(MODERN, NEWEST_LEGACY, "http", capabilities=WITH_TASKS)
    task = await task_of(client, "job", kinds="form")
    asked = (await reaches(client, task, "input_required"))["inputRequests"]
    await client.request("tasks/update", {**task, "inputResponses": {key: oblige(asked[key]) for key in asked}})
    await reaches(client, task, "completed")
    [answer] = [message["result"] for message in mock.events("received") if "result" in message]
    assert answer["_meta"] == {RELATED: mock.received("tasks/result")[0]["params"]}


async def test_a_modern_task_gets_one_answer_for_each_key_that_is_open(lab):
    client, mock = await lab.pair(NEWEST_LEGACY, MODERN, "http", asks=True)
    await client.call("job", kinds="form,roots")
    keys = [key for update in mock.received("tasks/update") for key in update["params"]["inputResponses"]]
    assert sorted(keys) == ["input-1", "input-2"]


@pytest.mark.parametrize(("revision", "server"), [(MODERN, NEWEST_LEGACY), (NEWEST_LEGACY, MODERN)])
async def test_a_task_is_cancelled_by_its_own_method(lab, revision, server):
    client, mock = await lab.pair(revision, server, capabilities=WITH_TASKS)
    await client.request("tasks/cancel", await task_of(client, "job", seconds=60))
    await eventually(lambda: mock.events("task cancelled"))
    await client.call("echo")
    assert mock.received("tools/call")[0]["id"] not in [
        each["params"]["requestId"] for each in mock.received(CANCELLED)
    ]


async def test_a_server_that_did_not_declare_tasks_cancel_is_not_sent_it(lab, monkeypatch):
    offered = {**features.capabilities(NEWEST_LEGACY), "tasks": {"requests": {"tools": {"call": {}}}}}
    monkeypatch.setattr(features, "capabilities", lambda revision: offered)
    client, mock = await lab.pair(MODERN, NEWEST_LEGACY, "http", capabilities=WITH_TASKS)
    await client.request("tasks/cancel", await task_of(client, "job", seconds=60))
    assert mock.received("tasks/cancel") == []


@pytest.mark.parametrize("revision", [ALL[2], MODERN])
async def test_a_batch_from_the_server_is_taken_apart(lab, revision):
    client = await lab.client(await lab.bridge(scripted(only=ALL[1])), revision)
    token = "ID" if revision == MODERN else 7  # On a shared session the token is the request's id.
    progress = rpc(method="notifications/progress", params={"progressToken": token, "progress": 1})
    batch = json.dumps([progress, rpc(id="ID", result={"content": []})]).replace('"ID"', "ID") + "\n"
    await client.request("tools/call", {"name": "raw", "arguments": {"parts": [batch]}, "_meta": {"progressToken": 7}})
    assert [each["progress"] for each in client.heard("notifications/progress")] == [0, 1]


async def test_only_its_own_id_completes_a_url_question(lab):
    client, mock = await lab.pair(MODERN, NEWEST_LEGACY, "http", asks=True, limits={"url_wait": 600})
    await listen(client, toolsListChanged=True)
    params = {"name": "sign_in", "arguments": {"confirms": False}}
    call = client.start("tools/call", retry(params, await step(client, params)))
    await client.call("echo")
    mock.server.announce(COMPLETE, params={"elicitationId": "unknown"})
    await client.call("change_lists")
    await client.wait_for(TOOLS_CHANGED)
    await client.call("echo")
    assert len(mock.runs_of("sign_in")) == 1
    mock.server.announce(COMPLETE, params={"elicitationId": "page-1"})
    assert text_of((await call)["result"]) == "signed in"


@pytest.mark.parametrize("kind", ["url", "sampling-tools"])
async def test_a_server_that_asks_in_an_undeclared_mode_gets_32602(lab, kind):
    capabilities = {"elicitation": {}, "sampling": {}}
    client, mock = await lab.pair(NEWEST_LEGACY, NEWEST_LEGACY, "http", capabilities=capabilities, sharing="single")
    await client.start("tools/call", asking(kinds=kind))
    [refusal] = await eventually(lambda: [each["error"] for each in mock.events("received") if "error" in each])
    assert refusal["code"] == -32602


async def test_a_clients_bytes_that_are_no_utf_8_never_reach_the_server(lab):
    bodies = []

    async def handler(request):
        bodies.append(await request.read())
        return web.Response(status=500) if b"caf" in bodies[-1] else await legacy_server(None)(request)

    client = await lab.client(await lab.bridge(await site(lab, handler) + "/mcp"), MODERN)
    body = json.dumps(client.message("tools/call", {"name": "t", "arguments": {"a": "café"}}), ensure_ascii=False)
    await client.send(body.encode("latin-1"), headers_of_call("t"))
    assert b"\xe9" not in b"".join(bodies)


async def test_a_modern_server_is_sent_no_response(lab):
    seen = []

    async def handler(request):
        seen.append(message := await request.json())
        if message.get("method") == "tools/call":
            events = [json.dumps(rpc(id=name, method=name)) for name in ("ping", "roots/list")]
            done = json.dumps(rpc(id=message["id"], result={"resultType": "complete", "content": []}))
            return await stream(request, *(f"data: {each}\n\n".encode() for each in [*events, done]))
        offer = {"supportedVersions": [MODERN], "capabilities": {}, "tools": [], "ttlMs": 0, "cacheScope": "private"}
        return web.json_response(rpc(id=message.get("id"), result={"resultType": "complete", **offer}))

    client = await lab.client(await lab.bridge(await site(lab, handler) + "/mcp"), MODERN)
    assert "input_required" in (await client.start("tools/call", {"name": "t"}))["error"]["message"]
    await client.request("tools/list")
    assert [message for message in seen if "method" not in message] == []


async def test_a_call_that_asked_for_a_task_is_not_cancelled_by_notification(lab):
    seen, gate = [], asyncio.Event()
    tool = {"name": "t", "inputSchema": {"type": "object"}, "execution": {"taskSupport": "required"}}
    moment = "2030-01-01T00:00:00Z"
    task = {"taskId": "t", "status": "working", "createdAt": moment, "lastUpdatedAt": moment, "ttl": None}
    capabilities = {"tools": {}, "tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}
    results = {
        "initialize": {"protocolVersion": NEWEST_LEGACY, "capabilities": capabilities},
        "tools/list": {"tools": [tool]},
        "tools/call": {"task": task},
    }

    async def handler(request):
        if request.method != "POST":
            return web.Response(status=405)
        seen.append(method := (message := await request.json())["method"])
        if method == "tools/call":
            await gate.wait()
        return web.json_response(rpc(id=message.get("id"), result=results.get(method, task)))

    client = await lab.run(await site(lab, handler) + "/mcp", MODERN, "--upstream-revision", NEWEST_LEGACY)
    call = client.start("tools/call", {"name": "t"})
    await eventually(lambda: "tools/call" in seen)
    await client.cancel(call)
    await client.request("tools/list")
    gate.set()
    await eventually(lambda: "tasks/cancel" in seen)
    assert "notifications/cancelled" not in seen


@pytest.mark.parametrize("version", ["2099-01-01", "banana"])
async def test_a_server_that_answers_with_an_unknown_version_is_left(lab, version):
    async def handler(request):
        message = await request.json() if request.method == "POST" else {}
        greeting = {"protocolVersion": version, "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
        return web.json_response(rpc(id=message.get("id"), result={**greeting, "tools": []}))

    client = await lab.client(await lab.bridge(await site(lab, handler) + "/mcp"), MODERN)
    assert version in (await client.start("tools/list")).get("error", {}).get("message", "")


async def test_posts_over_http_sse_name_the_agreed_version(lab):
    url, seen = await watched_server(lab, NEWEST_LEGACY, sse=True)
    await (await lab.client(await lab.bridge(url), MODERN)).call("echo")
    assert seen[-1][1].get("MCP-Protocol-Version") == NEWEST_LEGACY


async def test_an_undeclared_mode_gets_32602_under_a_modern_client_too(lab):
    client, mock = await lab.pair(MODERN, NEWEST_LEGACY, "http", capabilities={"elicitation": {}})
    await client.start("tools/call", asking(kinds="url"))
    [refusal] = await eventually(lambda: [each["error"] for each in mock.events("received") if "error" in each])
    assert refusal["code"] == -32602
