"""The client that the conformance suite starts. It knows no HTTP and no OAuth: `erabridge run` does all that."""

import asyncio
import contextlib
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

from erabridge_compat.client import Client
from erabridge_compat.protocol import ProtocolError
from erabridge_compat.wires import StdioWire

context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
SAMPLES = {"number": 2, "integer": 2, "string": "text", "boolean": True}


def answer(question):
    if question["method"] != "elicitation/create":
        return (
            {"roots": []}
            if question["method"] == "roots/list"
            else {"role": "assistant", "model": "m", "content": {"type": "text", "text": "a"}}
        )
    fields = question["params"]["requestedSchema"]["properties"]
    return {
        "action": "accept",
        "content": {name: field.get("default", SAMPLES.get(field["type"])) for name, field in fields.items()},
    }


async def main(url, folder):
    flags = ["--client-metadata-url", "https://conformance-test.local/client-metadata.json"]
    flags += ["--client-id", context["client_id"]] if "client_id" in context else []
    flags += ["--client-credentials"] if "client-credentials" in context.get("name", "") else []
    if "private_key_pem" in context:
        (key := Path(folder, "key.pem")).write_text(context["private_key_pem"])
        flags += ["--client-key", str(key)]
    browser = shlex.join([sys.executable, str(Path(__file__).with_name("browser.py"))]) + " %s"
    env = {
        "ERABRIDGE_STATE_DIR": folder,
        "BROWSER": browser,
        "ERABRIDGE_CLIENT_SECRET": context.get("client_secret", ""),
    }
    wire = StdioWire([sys.executable, "-m", "erabridge", "run", *flags, url], {**os.environ, **env})
    capabilities = {"elicitation": {}, "sampling": {}, "roots": {}}
    try:
        async with Client(
            wire, os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"], capabilities=capabilities, answer=answer
        ) as client:
            calls = [
                {
                    "name": tool["name"],
                    "arguments": {
                        name: SAMPLES.get(field.get("type"))
                        for name, field in tool["inputSchema"].get("properties", {}).items()
                    },
                }
                for tool in (await client.request("tools/list"))["tools"]
            ]
            for call in context.get("toolCalls", calls):
                with contextlib.suppress(ProtocolError):
                    await client.request("tools/call", call)
            if "headers" in os.environ["MCP_CONFORMANCE_SCENARIO"]:
                for kind, method, key in (("resources", "resources/read", "uri"), ("prompts", "prompts/get", "name")):
                    with contextlib.suppress(ProtocolError, KeyError):
                        for entry in (await client.request(f"{kind}/list"))[kind]:
                            await client.request(method, {key: entry[key]})
    finally:
        print("\n".join(wire.stderr), file=sys.stderr)


with tempfile.TemporaryDirectory() as state:
    asyncio.run(main(sys.argv[-1], state))
