"""All that a server offers, in a form that does not depend on its revision or its spelling."""

import asyncio
import json
from collections.abc import Collection, Iterator
from typing import Any

from erabridge_adapters import Chain, codec, schemas
from erabridge_adapters.era.opening import without_tasks
from erabridge_adapters.messages import Message, request, success
from erabridge_compat import first
from erabridge_compat.client import Client
from erabridge_compat.protocol import TASKS, Json, ProtocolError, at, has_experimental_tasks
from erabridge_compat.subject import LISTS, CannotRunError, NamedCall, Subject, entries_of, offers, questions_for
from erabridge_compat.wires import WireError

Snapshot = dict[tuple[str, str], Any]
"""By kind and name."""

_WAIT = 300
_KINDS = {"tools": "tool", "prompts": "prompt", "resources": "resource", "resourceTemplates": "template"}
_FIELDS_SINCE = {
    "annotations": first.ANNOTATIONS,
    "completions": first.COMPLETIONS,
    "title": first.TITLES,
    "outputSchema": first.STRUCTURED_OUTPUT,
    "structuredContent": first.STRUCTURED_OUTPUT,
    "_meta": first.META_RULES,
    "icons": first.ICONS,
    "tasks": first.TASKS,
    "extensions": first.EXTENSIONS,
}


async def snapshot(subject: Subject, revisions: Collection[str]) -> Snapshot:
    """As a client of the oldest of the revisions would see it."""
    common, both_declare_tasks = min(revisions), all(map(has_experimental_tasks, revisions))
    revision, greeting = next(iter(subject.greetings.items()))
    chain, seen = Chain(common, revision), Snapshot()
    try:
        async with subject.client(revision, questions_for(common)) as client, asyncio.timeout(_WAIT):
            for kind in (kind for kind in LISTS if offers(greeting, kind)):
                method, key = LISTS[kind]
                entries = [entry for entry in await _entries(client, kind) if isinstance(entry, dict)]
                for entry in _translated(chain, request(method), success({kind: entries}))["result"][kind]:
                    if kind == "tools" and both_declare_tasks:
                        entry["taskSupport"] = at(entry, "execution", "taskSupport") or "forbidden"
                    seen[_KINDS[kind], str(entry.get(key))] = _normal(_known_to(common, entry))
            for number, call in enumerate(subject.calls, 1):
                seen[_key_of(number, call)] = await _outcome(client, chain, call.params)
    except (WireError, ProtocolError, TimeoutError) as error:
        raise CannotRunError(subject.hide_secrets(f"{subject.name}: {str(error) or 'it did not answer'}")) from None
    declared = greeting.get("capabilities") or {}
    has_tasks = at(declared, "extensions", TASKS) is not None or "tasks" in declared
    capabilities = _known_to(common, codec.load(without_tasks(declared)) | ({"tasks": {}} if has_tasks else {}))
    return seen | {("capability", name): value for name, value in _flattened(capabilities)}


def lacks_tool(seen: Snapshot, number: int, call: NamedCall) -> bool:
    """A tool may work without being listed, so only a call that also failed says so."""
    return ("tool", call.name) not in seen and bool(seen[_key_of(number, call)].keys() & {"error", "isError"})


def _key_of(number: int, call: NamedCall) -> tuple[str, str]:
    return "call", f"{call.name} (#{number})"


async def _entries(client: Client, kind: str) -> list[Any]:
    try:
        return await entries_of(client, kind)
    except ProtocolError as error:
        if error.code == -32601:
            return []
        raise


async def _outcome(client: Client, chain: Chain, params: Json) -> Json:
    try:
        result = await client.request("tools/call", params)
    except ProtocolError as error:
        return {"error": error.code}
    kept = {key: result.get(key) for key in ("content", "structuredContent")} | {
        "isError": result.get("isError") or None
    }
    reply = _translated(chain, request("tools/call", params), success(_known_to(chain.client.name, kept)))
    return dict(reply.get("result") or reply)


def _translated(chain: Chain, asked: Message, reply: Message) -> Json:
    translated: Json = codec.load(codec.Raw(codec.encode(chain.to_client(reply, asked))))
    return translated


def _known_to(revision: str, entry: Any) -> Any:
    """Without what the revision has no field for. `execution` is how only one revision declares tasks."""
    if not isinstance(entry, dict):
        return entry
    known = {key: value for key, value in entry.items() if _FIELDS_SINCE.get(key, "") <= revision and value is not None}
    if isinstance(known.get("arguments"), list):
        known["arguments"] = [
            {"required": False, **_known_to(revision, each)} for each in known["arguments"] if isinstance(each, dict)
        ]
    return {
        key: value
        for key, value in known.items()
        if key != "execution" and (value not in ([], {}) or key not in ("arguments", "_meta", "annotations"))
    }


def _normal(entry: Json) -> Json:
    def tidy(node: Json, path: schemas.Path) -> None:
        node.pop("$schema", None)
        for key in ("required", "enum", "type"):
            if isinstance(node.get(key), list):
                node[key] = sorted(node[key], key=_spelling)
        if isinstance(node.get("type"), list) and len(node["type"]) == 1:
            [node["type"]] = node["type"]
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(node.get(key), list):
                # Only by what tells them apart, so that one with a small change still meets its old self.
                node[key].sort(key=lambda each: _spelling([at(each, name) for name in ("type", "$ref", "const")]))
        for key in [key for key in ("required", "properties") if node.get(key) in ([], {})]:
            del node[key]

    for key in entry.keys() & {"inputSchema", "outputSchema"}:
        entry[key] = schemas.rewrite(codec.load(schemas.upgrade_tuples(entry[key])), tidy)
    if isinstance(entry.get("arguments"), list):
        entry["arguments"] = {str(at(argument, "name")): argument for argument in entry["arguments"]}
    return entry


def _spelling(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _flattened(capabilities: Json) -> Iterator[tuple[str, Any]]:
    for name, value in capabilities.items():
        if name not in ("experimental", "extensions"):
            yield name, {}
        for key, member in value.items() if isinstance(value, dict) else ():
            if member is not False:
                yield f"{name}.{key}", member
