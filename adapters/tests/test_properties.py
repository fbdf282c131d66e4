"""What no revision changed crosses untouched."""

import json
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st

from erabridge_adapters import REVISIONS, Chain, encode, parse
from erabridge_adapters.parsing import parse_from_server

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

texts = st.text(st.characters(exclude_categories=()), max_size=6) | st.just("cut \ud83d")
numbers = st.integers() | st.sampled_from([2**64 + 1, -(10**30)]) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
novelties = st.dictionaries(texts.map("x-{}".format), values, max_size=3)
revisions = st.sampled_from(REVISIONS)


def message(**members):
    return parse(json.dumps({"jsonrpc": "2.0", "id": 1, **members}).encode())


def plain(translated):
    return json.loads(encode(translated))


def holds(outer, inner):
    """Whether all of `inner` is in `outer`, with the same types."""
    if isinstance(inner, dict):
        return isinstance(outer, dict) and all(key in outer and holds(outer[key], inner[key]) for key in inner)
    if isinstance(inner, list):
        return isinstance(outer, list) and len(outer) == len(inner) and all(map(holds, outer, inner))
    return json.dumps(outer) == json.dumps(inner)


@seeded
@given(revisions, revisions, st.sampled_from(["tools/call", "prompts/get", "com.example/x"]), novelties, novelties)
def test_a_request_arrives_as_sent(client, server, method, arguments, novel):
    params = {"name": "t", "arguments": arguments, "_meta": {"com.example/k": novel}, **novel}
    assert json.dumps(
        plain(Chain(client, server).to_server(message(method=method, params=params)))["params"]
    ) == json.dumps(params)


@seeded
@given(revisions, revisions, novelties, texts)
def test_unknown_fields_survive_at_every_level_of_a_result(client, server, novel, words):
    block = {"type": "text", "text": words, **novel}
    tool = {"name": words, "inputSchema": {"type": "object", "properties": {"a": novel}, **novel}, **novel}
    for method, result in {
        "tools/call": {"content": [block, {"type": "x-novel", **novel}]},
        "tools/list": {"tools": [tool], "nextCursor": words},
        "prompts/get": {"messages": [{"role": "user", "content": block, **novel}]},
        "resources/read": {"contents": [{"uri": "a:b", "text": words, **novel}]},
        "com.example/x": {},
    }.items():
        result = {**result, **novel, "_meta": {"com.example/k": novel}}
        translated = plain(Chain(client, server).to_client(message(result=result), message(method=method)))["result"]
        assert holds(translated, result)
        assert translated.keys() - result.keys() <= {"resultType", "ttlMs", "cacheScope"}


@seeded
@given(revisions, revisions, st.integers(-31999, 99999), texts, values)
def test_an_applications_error_arrives_as_sent(client, server, code, words, data):
    error = {"code": code, "message": words, "data": data}
    [reply] = parse_from_server(json.dumps({"jsonrpc": "2.0", "id": 1, "error": error}).encode())
    assert json.dumps(
        plain(Chain(client, server).to_client(reply, message(method="tools/call")))["error"]
    ) == json.dumps(error)


@seeded
@given(
    revisions, revisions, st.sampled_from(["1.10", "1e999", "0.1234567890123456789012345", "9" * 5000]), st.booleans()
)
def test_numbers_keep_their_digits(client, server, digits, with_surrogate):
    words = "\\ud83d" if with_surrogate else "plain"
    data = f'{{"jsonrpc":"2.0","id":1,"result":{{"content":[{{"type":"text","text":"{words}","n":{digits}}}]}}}}'
    translated = encode(Chain(client, server).to_client(parse(data.encode()), message(method="tools/call")))
    assert json.loads(translated, parse_float=Decimal, parse_int=Decimal)["result"]["content"][0]["n"] == Decimal(
        digits
    )
    assert digits.encode() in translated
