"""The official SDK 1.30's client. `SCENARIO (URL | COMMAND...)` prints what it saw, as JSON."""

import asyncio
import json
import os
import sys
import warnings

from mcp import ClientSession, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

warnings.simplefilter("ignore")
heard = asyncio.Queue()


async def elicit(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


async def sample(context, params):
    return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(type="text", text="Hi"))


async def list_roots(context):
    return types.ListRootsResult(roots=[types.Root(uri="file:///home")])


async def hear(message):
    if isinstance(message, types.ServerNotification):
        heard.put_nowait(message.root.method)


async def converse(session):
    tools = await session.list_tools()
    asked = await session.call_tool("test_input_required_result_multiple_inputs")
    await session.subscribe_resource("test://watched-resource")
    spoken = await session.call_tool("test_trigger_tool_change")
    notifications = [await heard.get(), await heard.get()]
    return {
        "tools": len(tools.tools),
        "asked": asked.content[0].text,
        "spoken": spoken.content[0].text,
        "heard": notifications,
    }


async def run_tasks(session):
    tasks, seen = session.experimental, []
    for name, arguments in (("job", {"kinds": "form"}), ("job", {"is_error": True}), ("echo", {"a": 1})):
        created = (await tasks.call_tool_as_task(name, arguments)).task
        async for status in tasks.poll_task(created.taskId):
            if status.status == "input_required":
                break
        result = await tasks.get_task_result(created.taskId, types.CallToolResult)
        seen.append([created.status, (await tasks.get_task(created.taskId)).status, result.content[0].text])
    slow = (await tasks.call_tool_as_task("job", {"seconds": 60})).task
    return [*seen, (await tasks.cancel_task(slow.taskId)).status]


async def main(scenario, target, *arguments):
    if "://" not in target:
        transport = stdio_client(StdioServerParameters(command=target, args=list(arguments), env=dict(os.environ)))
    else:
        transport = (sse_client if target.endswith("/sse") else streamable_http_client)(target)
    callbacks = {"elicitation_callback": elicit, "sampling_callback": sample, "list_roots_callback": list_roots}
    async with transport as (read, write, *_), ClientSession(read, write, message_handler=hear, **callbacks) as session:
        await session.initialize()
        print(json.dumps(await {"converse": converse, "tasks": run_tasks}[scenario](session)))


asyncio.run(main(*sys.argv[1:]))
