"""Each change, through the adapters alone."""

import json

import jsonschema
import pytest

from erabridge_adapters import Chain, RpcError, encode, parse
from erabridge_adapters.era import headers
from erabridge_adapters.tools import Catalog

FIRST, SECOND, THIRD, FOURTH, MODERN = "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"
TEXT = {"type": "text", "text": "a"}
AUDIO = {"type": "audio", "data": "QQ==", "mimeType": "audio/wav"}


def message(**members):
    return parse(json.dumps({"jsonrpc": "2.0", "id": 1, **members}).encode())


def plain(translated):
    return json.loads(encode(translated))


def result(chain, method, value, params=None):
    reply = plain(chain.to_client(message(result=value), message(method=method, params=params or {})))
    return reply.get("result") or reply["error"]


def listed(chain, **tool):
    return result(chain, "tools/list", {"tools": [{"name": "t", "inputSchema": {"type": "object"}, **tool}]})["tools"][
        0
    ]


def test_audio_becomes_a_resource_with_the_same_bytes():
    [block] = result(Chain(FIRST, MODERN), "tools/call", {"content": [{**AUDIO, "annotations": {"priority": 1}}]})[
        "content"
    ]
    assert (block["type"], block["annotations"]) == ("resource", {"priority": 1})
    assert (block["resource"]["blob"], block["resource"]["mimeType"]) == ("QQ==", "audio/wav")


@pytest.mark.parametrize(
    ("client", "method", "params", "lacking"),
    [
        (FIRST, "sampling/createMessage", {"messages": [{"role": "user", "content": [TEXT, AUDIO]}]}, "audio"),
        (THIRD, "sampling/createMessage", {"messages": [], "tools": [{"name": "t"}]}, "tools"),
        (THIRD, "elicitation/create", {"mode": "url", "url": "https://example.com"}, "URL"),
    ],
)
def test_what_cannot_be_expressed_is_an_error_that_names_the_side(client, method, params, lacking):
    with pytest.raises(RpcError, match=f"client's revision has no .*{lacking}"):
        Chain(client, MODERN).to_client(message(method=method, params=params))


def test_sampling_blocks_are_split_and_joined():
    question = message(
        method="sampling/createMessage", params={"messages": [{"role": "user", "content": [TEXT, AUDIO]}]}
    )
    messages = plain(Chain(THIRD, FOURTH).to_client(question))["params"]["messages"]
    assert messages == [{"role": "user", "content": TEXT}, {"role": "user", "content": AUDIO}]
    answer = Chain(MODERN, THIRD).to_server(message(result={"content": [TEXT, TEXT]}), question)
    assert plain(answer)["result"] == {"content": {"type": "text", "text": "a\na"}}


@pytest.mark.parametrize(
    ("words", "structured", "added"),
    [("3 rows", {"rows": 3}, True), ('{ "rows": 3 }', {"rows": 3}, False), ("hi", {"result": "hi"}, False)],
)
def test_structured_content_is_spelled_out_once(words, structured, added):
    value = {"content": [{"type": "text", "text": words}], "structuredContent": structured}
    blocks = result(Chain(SECOND, THIRD), "tools/call", value)["content"]
    assert [json.loads(block["text"]) for block in blocks[1:]] == [structured] * added


def test_a_title_is_put_where_older_clients_look():
    assert listed(Chain(SECOND, THIRD), title="T", annotations={"readOnlyHint": True})["annotations"] == {
        "title": "T",
        "readOnlyHint": True,
    }


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "integer"}}}, [1], ["a"]),
        ({"type": "array", "items": {"$ref": "#"}}, [[[]]], [[1]]),
        ({"anyOf": [{"type": "object", "required": ["a"]}, {"type": "null"}]}, {"a": 1}, {}),
        ({"$id": "urn:x:y", "$ref": "#/$defs/n", "$defs": {"n": {"type": "null"}}}, None, 1),
    ],
)
def test_a_wrapped_output_schema_judges_wrapped_content_as_before(schema, good, bad):
    chain = Chain(FOURTH, MODERN)
    wrapped = listed(chain, outputSchema=schema)["outputSchema"]
    contents = [
        result(chain, "tools/call", {"content": [], "structuredContent": each}, {"name": "t"}) for each in (good, bad)
    ]
    assert wrapped["type"] == "object"
    assert [jsonschema.Draft202012Validator(wrapped).is_valid(each["structuredContent"]) for each in contents] == [
        True,
        False,
    ]


def test_boolean_properties_become_objects():
    schema = listed(Chain(FOURTH, MODERN), inputSchema={"type": "object", "properties": {"a": True, "b": False}})[
        "inputSchema"
    ]
    assert schema["properties"] == {"a": {}, "b": {"not": {}}}


def test_an_unknown_result_type_is_an_error():
    assert "'novel'" in result(Chain(FOURTH, MODERN), "tools/call", {"resultType": "novel"})["message"]


@pytest.mark.parametrize(("client", "server"), [(MODERN, FIRST), (FIRST, FIRST)])
def test_an_input_schema_gains_its_type(client, server):
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    assert listed(Chain(client, server), inputSchema=draft)["inputSchema"] == {**draft, "type": "object"}


@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_draft_07_tuple_means_the_same_to_a_2020_12_reader(dialect):
    pair = {
        "type": "array",
        "items": [{"type": "integer"}, {"$ref": "#/properties/pair/items/0"}],
        "additionalItems": False,
    }
    properties = {"pair": pair, "items": {"const": {"items": [1]}}}
    old = {**dialect, "type": "object", "properties": properties, "dependencies": {"a": ["b"]}}
    new = listed(Chain(MODERN, FIRST), inputSchema=old)["inputSchema"]
    jsonschema.Draft202012Validator.check_schema(new)
    for value in ({"pair": [1, 2]}, {"pair": [1, "a"]}, {"pair": [1, 2, 3]}, {"items": {"items": [1]}}, {"a": 1}):
        assert jsonschema.Draft202012Validator(new).is_valid(value) == jsonschema.Draft7Validator(old).is_valid(value)


FORM = {
    "type": "object",
    "properties": {
        "size": {"type": "string", "oneOf": [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}]},
        "extras": {
            "type": "array",
            "items": {"anyOf": [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]},
            "default": ["b"],
            "minItems": 1,
        },
        "extras.a": {"type": "integer", "default": 3},
    },
    "required": ["size", "extras"],
}


def test_a_rich_form_steps_down_and_its_answer_steps_back_up():
    chain, question = (
        Chain(THIRD, MODERN),
        message(method="elicitation/create", params={"mode": "form", "requestedSchema": FORM}),
    )
    assert plain(chain.to_client(question))["params"] == {
        "requestedSchema": {
            "type": "object",
            "properties": {
                "size": {"type": "string", "enum": ["s", "l"], "enumNames": ["Small", "Large"]},
                "extras.a_": {
                    "type": "boolean",
                    "title": "extras: A",
                    "default": False,
                    "description": "Choose at least 1.",
                },
                "extras.b": {
                    "type": "boolean",
                    "title": "extras: B",
                    "default": True,
                    "description": "Choose at least 1.",
                },
                "extras.a": {"type": "integer", "default": 3, "description": "(default: 3)"},
            },
            "required": ["size"],
        }
    }

    def answer(content):
        return plain(chain.to_server(message(result={"action": "accept", "content": content}), question))

    assert answer({"size": "l", "extras.a_": True})["result"]["content"] == {
        "size": "l",
        "extras": ["a", "b"],
        "extras.a": 3,
    }
    assert "at least 1" in answer({"size": "l", "extras.b": False})["error"]["message"]


def catalogued(properties):
    catalog = Catalog()
    catalog.learn({"tools": [{"name": "t", "inputSchema": {"type": "object", "properties": properties}}]})
    return catalog["t"]


@pytest.mark.parametrize(
    "properties",
    [
        {"a": {"type": "string", "x-mcp-header": ""}},
        {"a": {"type": "string", "x-mcp-header": "A B"}},
        {"a": {"type": "string", "x-mcp-header": "A\n"}},
        {"a": {"type": "number", "x-mcp-header": "A"}},
        {"a": {"type": "string", "x-mcp-header": "A"}, "b": {"type": "string", "x-mcp-header": "a"}},
        {"a": {"type": "array", "items": {"type": "string", "x-mcp-header": "A"}}},
    ],
)
def test_an_invalid_header_annotation_is_found(properties):
    assert catalogued(properties).header_fault


@pytest.mark.parametrize(
    ("value", "header"),
    [
        ("us-west1", "us-west1"),
        (42, "42"),
        (True, "true"),
        (None, None),
        (" padded ", "=?base64?IHBhZGRlZCA=?="),
        ("=?base64?literal?=", "=?base64?PT9iYXNlNjQ/bGl0ZXJhbD89?="),
    ],
)
def test_arguments_are_mirrored_as_the_specification_shows(value, header):
    tool = catalogued({"outer": {"type": "object", "properties": {"a": {"type": "string", "x-mcp-header": "A"}}}})
    call = message(method="tools/call", params={"name": "t", "arguments": {"outer": {"a": value}}})
    assert headers.param_headers(call, tool, {b"mcp-param-a": b"stale"}).get("Mcp-Param-A") == header
    headers.check_param_headers(call, tool, {} if header is None else {b"mcp-param-a": header.encode()})
