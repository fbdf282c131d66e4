"""A server that runs on any Python SDK from 1.2 on."""

import asyncio
import json
import os

from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

server, state = Server("old"), {"calls": 0}


@server.list_tools()
async def list_tools():
    return [types.Tool(name="work", inputSchema={"type": "object"})]


@server.call_tool()
async def call_tool(name, arguments):
    state["calls"] += 1
    context = server.request_context
    if context.meta and context.meta.progressToken:
        await context.session.send_progress_notification(context.meta.progressToken, 0)
    await asyncio.sleep(arguments.get("seconds", 0))
    return [types.TextContent(type="text", text=json.dumps({**state, "pid": os.getpid()}))]


@server.read_resource()
async def read_resource(uri):
    raise ValueError(f"Unknown resource: {uri}")


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


asyncio.run(main())
