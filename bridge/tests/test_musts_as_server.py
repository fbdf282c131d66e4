"""What the specification requires of the bridge as its clients' server. `requirements.toml` gives the pages."""

import asyncio
import json

import pytest
from aiohttp import web

from erabridge_compat.client import hello_from, result_of, text_of
from erabridge_compat.protocol import rpc
from harness import (
    ALL,
    ANSWERS_ALL,
    LOG_LEVEL,
    MODERN,
    NEWEST_LEGACY,
    SUBSCRIPTION_ID,
    WITH_TASKS,
    headers_of_call,
    json_of,
    scripted,
    task_of,
)
from test_http_faults import legacy_server, reply_to, site
from test_http_front import refusal
from test_notifications import TOOLS_CHANGED, listen
from test_questions import asking, retry
from test_tasks import code_of

PROGRESS = "notifications/progress"
BATCHING = "2025-03-26"


async def test_a_modern_client_gets_no_code_that_its_revision_has_retired_or_not_defined(lab):
    client, _ = await lab.pair(MODERN, NEWEST_LEGACY, "http")
    codes = {-32002: -32602, -32001: -32001} | dict.fromkeys((-32020, -32021, -32022, -32042, -32099), -32603)
    assert {code: await code_of(client.call("fail", code=code)) for code in codes} == codes


async def test_a_request_without_a_handshake_or_an_envelope_inherits_nothing(lab):
    client = await lab.run(await lab.mock(NEWEST_LEGACY, "http", faults=["asks-undeclared"]), MODERN, asks=True)
    assert json_of(await client.call("ask"))[0]["action"] == "accept"
    client.capabilities = {}
    assert await code_of(client.call("ask")) == -32021
    assert (await client.start_message(rpc(id="bare", method="tools/list")))["error"]["code"] == -32602


async def test_a_list_is_never_answered_with_a_question(lab):
    client = await lab.client(await lab.bridge(scripted(lists_need_roots=True)), MODERN, asks=True)
    assert (await client.start("tools/list"))["result"]["resultType"] == "complete"


async def test_lists_are_the_same_on_each_connection_and_their_pages_share_a_scope(lab):
    first, _ = await lab.pair(MODERN, NEWEST_LEGACY, "http")
    methods = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
    pages = [await first.request(method) for method in methods]
    await first.call("count")
    second = await lab.client(lab.url, MODERN)
    assert [await second.request(method) for method in methods] == pages
    pages.append(await first.request("tools/list", {"cursor": pages[0]["nextCursor"]}))
    assert {(page["ttlMs"], page["cacheScope"]) for page in pages} == {(0, "private")}


@pytest.mark.parametrize("revision", [NEWEST_LEGACY, MODERN])
@pytest.mark.parametrize("server", [NEWEST_LEGACY, MODERN])
async def test_the_servers_features_are_declared_and_no_others(lab, revision, server):
    async def declared(client):
        return (client.greeting or await client.request("server/discover"))["capabilities"].keys()

    client, _ = await lab.pair(revision, server, "http")
    assert await declared(client) >= {"tools", "prompts", "resources", "logging", "completions"}
    assert await declared(await lab.client(await lab.bridge(scripted()), revision)) == {"tools"}


@pytest.mark.parametrize("server", [NEWEST_LEGACY, MODERN])
async def test_listens_on_one_pipe_are_told_apart_and_get_no_logs(lab, server):
    client = await lab.run(await lab.mock(server), MODERN)
    tools, _ = await listen(client, toolsListChanged=True)
    wanted = {"notifications": {"promptsListChanged": True}, "_meta": {LOG_LEVEL: "debug"}}
    prompts = client.start("subscriptions/listen", wanted)
    await client.wait_for("notifications/subscriptions/acknowledged", 2)
    await client.call("log")
    await client.call("change_lists")
    await client.wait_for("notifications/prompts/list_changed")
    news = [each for each in client.received if "method" in each][2:]
    assert [(each["method"], each["params"]["_meta"][SUBSCRIPTION_ID]) for each in news] == [
        (TOOLS_CHANGED, tools.id),
        ("notifications/prompts/list_changed", prompts.id),
    ]


async def test_a_modern_client_is_not_told_of_a_legacy_servers_own_business(lab):
    client = await lab.run(scripted(), MODERN)
    notes = [
        rpc(method="notifications/cancelled", params={"requestId": 1}),
        rpc(method="notifications/elicitation/complete", params={"elicitationId": "unknown"}),
        rpc(method=TOOLS_CHANGED),
    ]
    lines = [*map(json.dumps, notes), '{"jsonrpc":"2.0","id":ID,"result":{"content":[]}}', ""]
    await client.call("raw", parts=["\n".join(lines)])
    assert [each.get("method") for each in client.received] == [None]


async def test_stdio_answers_no_notification_and_keeps_an_indented_reply_on_one_line(lab):
    async def indented(request, message):
        return web.Response(text=json.dumps(json.loads(reply_to(message)), indent=2))

    client = await lab.run(await site(lab, legacy_server(indented)) + "/mcp", MODERN)
    await client.send(rpc(method="notifications/com.example"))
    assert text_of(await client.call("t")) == "é"
    assert (len(client.received), client.wire.noise) == (1, [])


async def test_every_endpoint_refuses_a_foreign_origin(lab):
    client, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http")
    base = lab.url.removesuffix("/mcp")
    for route in ("POST /mcp", "GET /mcp", "DELETE /mcp", "OPTIONS /mcp", "GET /sse", "POST /messages"):
        method, path = route.split()
        async with client.wire.request(method, base + path, {"Origin": "https://evil.example"}) as response:
            assert response.status == 403, route


async def test_a_mirrored_header_must_be_ascii_and_only_the_lower_case_marker_is_decoded(lab):
    client, _ = await lab.pair(MODERN, NEWEST_LEGACY, "http")
    for region, header in (("Zürich", "Zürich"), ("north", "=?BASE64?bm9ydGg=?=")):
        call = client.message("tools/call", {"name": "regional", "arguments": {"region": region}})
        assert await refusal(client, call, {"Mcp-Param-Region": header}) == (400, -32020)


@pytest.mark.parametrize("server", [ALL[0], MODERN])
async def test_an_unknown_version_in_initialize_gets_a_known_one(lab, server):
    client = await lab.client(await lab.bridge(await lab.mock(server, "http")), "2025-01-01")
    lab.clients.remove(client)  # It has no published schema.
    assert client.greeting["protocolVersion"] == NEWEST_LEGACY


async def test_a_get_has_a_stream_or_405_and_a_message_without_a_session_is_refused(lab):
    client, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http")
    async with client.wire.request("GET", lab.url, {"Accept": "text/event-stream"}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
    async with client.wire.request("GET", lab.url, {"Mcp-Session-Id": ""}) as response:
        assert response.status == 405
    for message in (rpc(method="notifications/initialized"), rpc(id=1, result={})):
        assert (await client.send(message)).status == 202
        assert (await client.send(message, {"Mcp-Session-Id": ""})).status == 400


async def test_a_batch_may_hold_answers_but_no_initialize(lab):
    client, _ = await lab.pair(BATCHING, MODERN, "http", asks=True)
    client.answer = lambda question: asyncio.Future()
    call = client.start("tools/call", {"name": "ask", "arguments": {"kinds": "roots,roots"}})
    await client.wait_for("roots/list", 2)
    answers = [rpc(id=each["id"], result={"roots": []}) for each in client.received if "method" in each]
    for batch in (answers, [rpc(method="notifications/com.example")] * 2):
        delivery = await client.send(batch)
        assert (delivery.status, delivery.text) == (202, "")
    assert json_of((await call)["result"]) == [{"roots": []}] * 2
    delivery = await client.send([client.message("initialize", hello_from(BATCHING)), client.message("ping")])
    assert delivery.headers["Content-Type"] == "application/json"
    assert [reply.get("error", {}).get("code") for reply in delivery.messages] == [-32600, None]


@pytest.mark.parametrize(("revision", "server"), [(NEWEST_LEGACY, MODERN), (MODERN, NEWEST_LEGACY), (ALL[2], ALL[3])])
async def test_no_request_id_is_used_twice_on_either_side(lab, revision, server):
    client, mock = await lab.pair(revision, server, "http", asks=True)
    for _ in range(2):
        await client.start("tools/list", id="again")
        await client.call("ask", kinds="form,sampling", rounds=2)
    for messages in (client.received, mock.events("received")):
        ids = [each["id"] for each in messages if "id" in each and each.get("method", "initialize") != "initialize"]
        assert len(set(ids)) == len(ids)


async def test_the_end_of_a_url_question_is_told_to_its_own_client_alone(lab):
    asker, _ = await lab.pair(NEWEST_LEGACY, NEWEST_LEGACY, "http", asks=True)
    bystander = await lab.client(lab.url, NEWEST_LEGACY, asks=True)
    error = (await asker.start("tools/call", {"name": "sign_in"}))["error"]
    [page], [end] = error["data"]["elicitations"], await asker.wait_for("notifications/elicitation/complete")
    assert (error["code"], page["mode"], page["elicitationId"]) == (-32042, "url", end["elicitationId"])
    await bystander.call("change_lists")
    await bystander.wait_for(TOOLS_CHANGED)
    assert bystander.heard("notifications/elicitation/complete") == []


async def test_an_experimental_tasks_progress_ends_with_it(lab):
    client, _ = await lab.pair(NEWEST_LEGACY, MODERN, "http")
    call = {"name": "wait", "arguments": {"seconds": 60, "steps": 6000}, "task": {}, "_meta": {"progressToken": 1}}
    task = {"taskId": (await client.request("tools/call", call))["task"]["taskId"]}
    await client.wait_for(PROGRESS)
    await client.request("tasks/cancel", task)
    await client.wait_for("notifications/tasks/status")
    await client.call("wait")
    assert [each["method"] for each in client.received if "method" in each][-1] == "notifications/tasks/status"


@pytest.mark.parametrize(("revision", "server"), [(MODERN, NEWEST_LEGACY), (NEWEST_LEGACY, MODERN)])
async def test_each_task_has_a_long_id_of_its_own_that_works_at_once(lab, revision, server):
    client, _ = await lab.pair(revision, server, "http", capabilities=WITH_TASKS)

    async def made_and_found():
        return (await client.request("tasks/get", await task_of(client, "job")))["taskId"]

    ids = await asyncio.gather(*(made_and_found() for _ in range(10)))
    assert (len({id[:24] for id in ids}), len({id[-20:] for id in ids})) == (10, 10)


async def test_a_servers_bytes_that_are_no_utf_8_never_reach_the_client(lab):
    client = await lab.client(await lab.bridge(scripted()), MODERN)
    reply = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"caf\xe9"}]}}\n'
    body = json.dumps(client.message("tools/call", {"name": "raw", "arguments": {"parts": [reply]}})).encode()
    async with client.wire.request("POST", client.wire.url, headers_of_call("raw"), body) as response:
        assert "caf\ufffd" in (await response.read()).decode()


async def test_a_retry_without_the_extension_gets_no_task(lab):
    client, _ = await lab.pair(MODERN, NEWEST_LEGACY, "http", capabilities=WITH_TASKS, task_after=0.5)
    params = asking(rounds=2, after=0.35)
    interim = result_of(await client.start("tools/call", params))
    client.capabilities = ANSWERS_ALL
    assert result_of(await client.start("tools/call", retry(params, interim)))["resultType"] != "task"


@pytest.mark.parametrize("code", [-32002, -32042, -32050])
async def test_a_refused_handshake_reaches_a_modern_client_with_a_code_of_its_revision(lab, code):
    async def refuses(request):
        return web.json_response(rpc(id=(await request.json())["id"], error={"code": code, "message": "No"}))

    client = await lab.client(await lab.bridge(await site(lab, refuses) + "/mcp"), MODERN)
    assert await code_of(client.request("tools/list")) in (-32602, -32603)


async def test_only_sound_trace_context_is_copied_from_headers(lab):
    client, _ = await lab.pair(MODERN, MODERN, "http")
    sound = "00-0af7651916cd43dd8448eb211c80319c-00f067aa0ba902b7-01"
    for header, expected in ((sound, sound), ("junk", None)):
        reply = await client.start_message(client.message("com.example/reflect"), {"traceparent": header})
        assert reply["result"]["params"]["_meta"].get("traceparent") == expected


async def test_under_run_a_task_that_can_be_got_is_listed(lab):
    mock = await lab.mock(MODERN, "http")
    task = await task_of(first := await lab.run(mock, NEWEST_LEGACY), "echo")
    await first.request("tasks/result", task)
    second = await lab.run(mock, NEWEST_LEGACY)
    await second.request("tasks/get", task)
    assert task["taskId"] in [each["taskId"] for each in (await second.request("tasks/list"))["tasks"]]


async def test_the_probes_refuse_a_foreign_origin(lab):
    client, _ = await lab.pair(MODERN, MODERN, "http")
    for path in ("/healthz", "/readyz"):
        async with client.wire.request("GET", lab.url.replace("/mcp", path), {"Origin": "https://evil.example"}) as got:
            assert got.status == 403
