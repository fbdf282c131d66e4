"""Checks messages against the published schemas, which `MCP_SCHEMAS` points to."""

import json
import os
from functools import cache
from pathlib import Path

import jsonschema

FOLDER = os.environ.get("MCP_SCHEMAS")
RESULTS = {
    "initialize": "InitializeResult",
    "server/discover": "DiscoverResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
    "prompts/list": "ListPromptsResult",
    "prompts/get": "GetPromptResult",
    "resources/list": "ListResourcesResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "resources/read": "ReadResourceResult",
    "completion/complete": "CompleteResult",
    "subscriptions/listen": "SubscriptionsListenResult",
    "elicitation/create": "ElicitResult",
    "sampling/createMessage": "CreateMessageResult",
    "roots/list": "ListRootsResult",
    "tasks/get": "GetTaskResult",
    "tasks/list": "ListTasksResult",
    "tasks/cancel": "CancelTaskResult",
    "tasks/update": "UpdateTaskResult",
    "tasks/result": "CallToolResult",
}
EXTENSION = "tasks-extension"


@cache
def schema(name):
    document = json.loads((Path(FOLDER) / f"{name}.json").read_text())
    return document, "$defs" if "$defs" in document else "definitions"


@cache
def validator(name, definition):
    document, key = schema(name)
    return jsonschema.validators.validator_for(document)({**document, "$ref": f"#/{key}/{definition}"})


@cache
def definitions_by_method(name):
    document, key = schema(name)
    by_method = {}
    for title, entry in document[key].items():
        for part in [entry, *entry.get("allOf", ())]:
            if method := part.get("properties", {}).get("method", {}).get("const"):
                by_method[method] = title
    return by_method


def check(message, revision, request=None):
    """`request` is what a reply answers."""
    if FOLDER is None or ("error" in message and "id" not in message and revision < "2025-11-25"):
        return
    validator(revision, "JSONRPCMessage").validate(message)
    method = (request or message).get("method", "")
    source = EXTENSION if revision >= "2026" and method.startswith(("tasks/", "notifications/tasks")) else revision
    if "method" in message:
        if method in definitions_by_method(source):
            validator(source, definitions_by_method(source)[method]).validate(message)
        else:
            assert method.startswith(("com.example/", "notifications/com.example")), f"{revision} has no {method}"
    elif "result" in message and request is not None:
        result = message["result"]
        if result.get("resultType") == "input_required":
            definition = "InputRequiredResult"
        elif result.get("resultType") == "task" or "task" in result:
            source, definition = EXTENSION if revision >= "2026" else revision, "CreateTaskResult"
        else:
            definition = RESULTS.get(method, "Result")
        validator(source, definition).validate(result)
