"""`erabridge mock`, and what it says of its clients."""

import asyncio
import json
import signal
import sys

import pytest
from kit_rig import FIRST, TOKENS

from erabridge_compat.client import Client, hello_from, text_of
from erabridge_compat.mock.faults import FAULTS
from erabridge_compat.mock.http import MockHttp
from erabridge_compat.mock.server import MockServer
from erabridge_compat.protocol import PREFIX, rpc
from harness import ERABRIDGE, MODERN, NEWEST_LEGACY, command

HELLO = rpc(id="hello", method="initialize", params=hello_from(NEWEST_LEGACY))
OPENING = [HELLO, rpc(method="notifications/initialized")]


@pytest.mark.parametrize(
    ("revision", "message", "headers", "mistake"),
    [
        (MODERN, rpc(id=1, method="tools/list"), {}, "_meta needs"),
        (MODERN, ("tools/list", {}), {"Mcp-Method": ""}, "the header Mcp-Method"),
        (MODERN, ("tools/call", {"name": "regional", "arguments": {"region": "a"}}), {}, "Mcp-Param-Region"),
        (MODERN, ("tools/list", {"_meta": {PREFIX + "logLevel": "loud"}}), {}, "unknown log level"),
        (MODERN, ("tools/list", {}), {"Accept": "application/json"}, "Accept must list"),
        (MODERN, ("subscriptions/listen", {"notifications": {"resourceSubscriptions": [7]}}), {}, "wrong type"),
        (NEWEST_LEGACY, HELLO, {}, "initialize was sent twice"),
        (NEWEST_LEGACY, [rpc(id=1, method="ping")], {}, "one JSON-RPC 2.0 object"),
        (NEWEST_LEGACY, b"{", {}, "not JSON"),
        (NEWEST_LEGACY, rpc(id=9, result={}), {}, "no question"),
        (NEWEST_LEGACY, ("ping", None), {"MCP-Protocol-Version": ""}, "must name the agreed revision"),
        (NEWEST_LEGACY, ("ping", None), {"Mcp-Session-Id": ""}, "Mcp-Session-Id is missing"),
        (NEWEST_LEGACY, ("tools/list", {"cursor": "made up"}), {}, "unknown cursor"),
        (NEWEST_LEGACY, ("tools/call", {"name": "job"}), {}, "must be called as a task"),
    ],
)
async def test_a_mistake_is_recorded(rig, revision, message, headers, mistake):
    async with Client(await rig.mock(revision, "http"), revision) as client:
        await client.send(client.message(*message) if isinstance(message, tuple) else message, headers)
    [recorded] = rig.events("mistake")
    assert mistake in recorded


@pytest.mark.parametrize(
    ("opening", "expected", "said"),
    [(OPENING, 0, ""), ([HELLO], 1, "the client's mistake: tools/list came before the handshake was complete\n")],
)
async def test_on_stdio_a_mistake_is_printed_and_sets_the_exit_code(opening, expected, said):
    lines = "".join(f"{json.dumps(each)}\n" for each in [*opening, rpc(id=1, method="tools/list")])
    status, out, err = await command("mock", "--revision", NEWEST_LEGACY, stdin=lines.encode())
    assert (status, err) == (expected, said)
    assert ("error" if expected else "result") in json.loads(out.splitlines()[1])


@pytest.mark.parametrize("transport", [[], ["--port", "0", "--token", TOKENS[0]]])
async def test_it_serves_until_it_is_interrupted(transport):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*ERABRIDGE, "mock", *transport, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        if transport:
            url = (await process.stderr.readline()).decode().split()[-1]
            async with Client(url, MODERN, headers=FIRST) as client:
                assert text_of(await client.call("echo", a=1)) == '{"a": 1}'
        else:
            process.stdin.write(json.dumps(HELLO).encode() + b"\n")
            assert json.loads(await process.stdout.readline())["error"]["data"]["supported"] == [MODERN]
    finally:
        process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
    assert await process.stderr.read() == b""
    assert await process.wait() == 0 or sys.platform == "win32"


async def test_an_argument_of_the_wrong_type_is_named(rig):
    async with Client(await rig.mock(MODERN, "http"), MODERN) as client:
        assert text_of(await client.call("wait", seconds="1")) == "Bad arguments: seconds must be of type number"


async def test_faults_are_listed_and_a_wrong_one_is_refused():
    listing = (await command("mock", "--list-faults"))[1]
    assert [line.split()[0] for line in listing.splitlines()] == list(FAULTS)
    refusal = "erabridge: unknown fault 'no-pings'; did you mean no-ping?\n"
    assert await command("mock", "--fault", "no-pings") == (2, "", refusal)


async def test_a_bridge_without_the_token_is_sent_to_no_other_host():
    async with MockHttp(MockServer(MODERN), tokens=TOKENS).serving() as url:
        status, _, err = await command("probe", url)
    assert status == 2
    assert f"the issuer {url.removesuffix('/mcp')} publishes no metadata" in err
