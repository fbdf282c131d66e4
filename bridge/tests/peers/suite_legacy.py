"""A legacy-only stdio server for the conformance suite, on the official SDK 1.30."""

import asyncio
import warnings
from itertools import count

import suite
from mcp import McpError, types
from mcp.server import session
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server

warnings.simplefilter("ignore", DeprecationWarning)

ANSWERS = {
    "elicitation/create": types.ElicitResult,
    "sampling/createMessage": types.CreateMessageResult,
    "roots/list": types.ListRootsResult,
}
TASK_SUPPORT = {
    "greet": "forbidden",
    **dict.fromkeys(("slow_compute", "protocol_error_job", "confirm_delete", "multi_input"), "optional"),
    **dict.fromkeys(("failing_job", "test_tool_with_task"), "required"),
}
TOOLS = suite.TOOLS + [
    {"name": name, "description": name, "inputSchema": {"type": "object"}, "execution": {"taskSupport": support}}
    for name, support in TASK_SUPPORT.items()
]

# The SDK makes a task's question's id from a memory address, so two at once may share one, and the task never ends.
session.id = lambda _, numbers=count(): next(numbers)  # noqa: B008

server = Server("suite-legacy")
tasks = server.experimental.enable_tasks()


def handles(request, result):
    def register(answer):
        async def handler(message):
            value = answer(message and message.params)
            value = await value if asyncio.iscoroutine(value) else value
            return types.ServerResult(result.model_validate(value) if isinstance(value, dict) else value)

        server.request_handlers[request] = handler

    return register


async def ask(question):
    request = types.ServerRequest.model_validate(question)
    answer = await server.request_context.session.send_request(request, ANSWERS[question["method"]])
    return answer.model_dump(mode="json", exclude_none=True)


async def work(name, arguments, task, answers):
    await asyncio.sleep(arguments.get("seconds", 0))
    if task is not None and (await tasks.store.get_task(task.task_id)).status == "cancelled":
        await asyncio.Future()  # The SDK ends the process if a cancelled task's work returns.
    if name == "protocol_error_job":
        raise RuntimeError("broke on purpose")
    if name in ("confirm_delete", "multi_input"):
        schema = suite.form("", confirm="boolean")["params"]["requestedSchema"]
        replies = await asyncio.gather(
            *(task.elicit(f"Sure {n}?", schema) for n in range(2 if name == "multi_input" else 1))
        )
        answers = [reply.model_dump() for reply in replies]
    return types.CallToolResult.model_validate(
        {**suite.answered([arguments, answers]), "isError": name == "failing_job"}
    )


@handles(types.CallToolRequest, types.CallToolResult)
async def call_tool(params):
    name, arguments, context = params.name, params.arguments or {}, server.request_context
    if name in suite.ROUNDS:
        return suite.answered([await asyncio.gather(*map(ask, questions)) for questions in suite.ROUNDS[name]])
    if name == "greet":
        return suite.said(f"Hello, {arguments['name']}!")
    if name in TASK_SUPPORT:
        answers = await ask(suite.NAME) if name == "test_tool_with_task" else None
        if params.task is None:
            return await work(name, arguments, None, answers)
        return await context.experimental.run_task(lambda task: work(name, arguments, task, answers))
    if name == "test_tool_with_progress":
        for done in (0, 50, 100):
            await context.session.send_progress_notification(context.meta.progressToken, done, 100)
    elif "logging" in name:
        await context.session.send_log_message("info", "working")
    elif name == "test_trigger_tool_change":
        await context.session.send_tool_list_changed()
    elif name == "test_trigger_prompt_change":
        await context.session.send_prompt_list_changed()
    return suite.RESULTS.get(name, suite.said("done"))


@handles(types.GetPromptRequest, types.GetPromptResult)
async def get_prompt(params):
    asks = params.name == "test_input_required_result_prompt"
    return suite.prompt(params.name, await ask(suite.form("Context?", context="string")) if asks else params.arguments)


@handles(types.ReadResourceRequest, types.ReadResourceResult)
def read_resource(params):
    if (result := suite.read(str(params.uri))) is None:
        raise McpError(types.ErrorData(code=-32002, message="Resource not found", data={"uri": str(params.uri)}))
    return result


handles(types.ListToolsRequest, types.ListToolsResult)(lambda _: {"tools": TOOLS})
handles(types.ListPromptsRequest, types.ListPromptsResult)(lambda _: {"prompts": suite.PROMPTS})
handles(types.ListResourcesRequest, types.ListResourcesResult)(lambda _: {"resources": suite.RESOURCES})
handles(types.ListResourceTemplatesRequest, types.ListResourceTemplatesResult)(
    lambda _: {"resourceTemplates": suite.TEMPLATES}
)
handles(types.CompleteRequest, types.CompleteResult)(lambda _: {"completion": {"values": []}})
handles(types.SetLevelRequest, types.EmptyResult)(lambda _: {})


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options(NotificationOptions(True, True, True)))


asyncio.run(main())
