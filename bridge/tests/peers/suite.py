"""What the conformance suite expects of a server, as plain data for the SDKs of both eras."""

import json

PIXEL = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}


def text(words):
    return {"type": "text", "text": words}


def said(words):
    return {"content": [text(words)]}


def embedded(uri, words):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": words}}


def form(message, **properties):
    schema = {
        "type": "object",
        "properties": {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()},
    }
    return {"method": "elicitation/create", "params": {"mode": "form", "message": message, "requestedSchema": schema}}


def sample(prompt):
    return {
        "method": "sampling/createMessage",
        "params": {"messages": [{"role": "user", "content": text(prompt)}], "maxTokens": 100},
    }


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


ROOTS = {"method": "roots/list", "params": {}}
NAME = form("Your name?", name="string")
OPTIONS = ["option1", "option2", "option3"]

RESULTS = {
    "test_simple_text": said("This is a simple text response for testing."),
    "test_image_content": {"content": [PIXEL]},
    "test_audio_content": {"content": [{"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="}]},
    "test_embedded_resource": {"content": [embedded("test://embedded-resource", "embedded")]},
    "test_multiple_content_types": {"content": [text("several"), PIXEL, embedded("test://mixed", "embedded")]},
    "test_error_handling": {**said("failed on purpose"), "isError": True},
}

# The rounds of questions that each tool asks before it returns the answers.
ROUNDS = {
    "test_sampling": [[sample("Say something")]],
    "test_missing_capability": [[sample("Say something")]],
    "test_elicitation": [[form("Who are you?", username="string", email="string")]],
    "test_streaming_elicitation": [[NAME]],
    "test_elicitation_sep1034_defaults": [
        [
            form(
                "Defaults",
                name={"type": "string", "default": "John Doe"},
                age={"type": "integer", "default": 30},
                score={"type": "number", "default": 95.5},
                status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
                verified={"type": "boolean", "default": True},
            )
        ]
    ],
    "test_elicitation_sep1330_enums": [
        [
            form(
                "Choices",
                untitledSingle={"type": "string", "enum": OPTIONS},
                titledSingle={"type": "string", "oneOf": titled("value1", "value2")},
                legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
                untitledMulti={"type": "array", "items": {"type": "string", "enum": OPTIONS}},
                titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
            )
        ]
    ],
    "test_input_required_result_elicitation": [[NAME]],
    "test_input_required_result_sampling": [[sample("The capital of France?")]],
    "test_input_required_result_capabilities": [[sample("Say something")]],
    "test_input_required_result_list_roots": [[ROOTS]],
    "test_input_required_result_request_state": [[form("Sure?", ok="boolean")]],
    "test_input_required_result_tampered_state": [[form("Sure?", ok="boolean")]],
    "test_input_required_result_multiple_inputs": [[NAME, sample("Greet"), ROOTS]],
    "test_input_required_result_multi_round": [[NAME], [form("Your colour?", color="string")]],
}

ACTIVE = [
    "test_tool_with_progress",
    "test_tool_with_logging",
    "test_logging_tool",
    "test_trigger_tool_change",
    "test_trigger_prompt_change",
]
TOOLS = [
    {"name": name, "description": name, "inputSchema": {"type": "object"}} for name in [*RESULTS, *ROUNDS, *ACTIVE]
]
RESOURCES = [
    {"uri": f"test://{name}", "name": name, "description": name}
    for name in ("static-text", "static-binary", "watched-resource")
]
TEMPLATES = [{"uriTemplate": "test://template/{id}/data", "name": "template", "description": "template"}]
PROMPTS = [
    {"name": name, "description": name}
    for name in (
        "test_simple_prompt",
        "test_prompt_with_arguments",
        "test_prompt_with_embedded_resource",
        "test_prompt_with_image",
        "test_input_required_result_prompt",
    )
]


def answered(answers):
    return said(f"state-ok {json.dumps(answers)}")


def read(uri):
    """None for a resource that does not exist."""
    if uri == "test://static-binary":
        return {"contents": [{"uri": uri, "mimeType": "image/png", "blob": PIXEL["data"]}]}
    if uri.startswith("test://template/") or uri in [resource["uri"] for resource in RESOURCES]:
        return {"contents": [{"uri": uri, "mimeType": "text/plain", "text": f"The content of {uri}"}]}
    return None


def prompt(name, arguments):
    blocks = [text(f"{name} with {arguments}")]
    if name.endswith("image"):
        blocks.insert(0, PIXEL)
    if name.endswith("resource"):
        blocks.insert(0, embedded(arguments["resourceUri"], "embedded"))
    return {"messages": [{"role": "user", "content": block} for block in blocks]}
