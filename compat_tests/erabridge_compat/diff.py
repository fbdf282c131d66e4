"""`erabridge diff`: what differs between two servers, once their revisions' own differences are set aside."""

import asyncio
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from erabridge_adapters import Chain, codec, schemas
from erabridge_adapters.era.opening import without_tasks
from erabridge_adapters.messages import Message, request, success
from erabridge_compat.client import Client
from erabridge_compat.protocol import TASKS, Json, ProtocolError, at
from erabridge_compat.subject import LISTS, CannotRunError, Subject, entries_of, offers, questions_for
from erabridge_compat.wires import WireError

_WAIT = 300
_LONGEST_SHOWN = 120
_KINDS = {"tools": "tool", "prompts": "prompt", "resources": "resource", "resourceTemplates": "template"}
_FIELDS_SINCE = {
    **dict.fromkeys(("title", "outputSchema", "_meta", "structuredContent"), "2025-06-18"),
    **dict.fromkeys(("icons", "tasks"), "2025-11-25"),
    **dict.fromkeys(("annotations", "completions"), "2025-03-26"),
    "extensions": "2026-07-28",
}
_COSMETIC = ("title", "description", "default", "examples", "$comment", "deprecated")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
_NAME = "*"
_ABSENT = object()


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    change: str
    breaks: bool


async def compare(old: Subject, new: Subject) -> list[Difference]:
    for subject in (old, new):
        await subject.find_revisions(newest_only=True)
    common = min(next(iter(subject.greetings)) for subject in (old, new))
    before, after = await _snapshot(old, common), await _snapshot(new, common)

    def hide(text: str) -> str:
        return new.hide_secrets(old.hide_secrets(text))

    found = []
    for kind, name in dict.fromkeys([*before, *after]):
        was, now = before.get((kind, name), _ABSENT), after.get((kind, name), _ABSENT)
        for path, earlier, later in _leaves((), was, now):
            breaks = later is _ABSENT if not path and _ABSENT in (was, now) else _breaks(kind, path, earlier, later)
            found.append(Difference(kind, hide(name), _in_words(path, earlier, later, hide), breaks))
    return found


async def _snapshot(subject: Subject, common: str) -> dict[tuple[str, str], Any]:
    """All that a server offers, as a client of the revision `common` would see it."""
    revision, greeting = next(iter(subject.greetings.items()))
    chain, seen = Chain(common, revision), dict[tuple[str, str], Any]()
    try:
        async with subject.client(revision, questions_for(common)) as client, asyncio.timeout(_WAIT):
            for kind in (kind for kind in LISTS if offers(greeting, kind)):
                method, key = LISTS[kind]
                entries = [entry for entry in await _entries(client, kind) if isinstance(entry, dict)]
                for entry in _translated(chain, request(method), success({kind: entries}))["result"][kind]:
                    seen[_KINDS[kind], str(entry.get(key))] = _normal(_known_to(common, entry))
            for number, call in enumerate(subject.calls, 1):
                seen["call", f"{call.name} (#{number})"] = await _outcome(client, chain, call.params)
    except (WireError, ProtocolError, TimeoutError) as error:
        raise CannotRunError(subject.hide_secrets(f"{subject.name}: {str(error) or 'it did not answer'}")) from None
    declared = greeting.get("capabilities") or {}
    has_tasks = at(declared, "extensions", TASKS) is not None or "tasks" in declared
    capabilities = _known_to(common, codec.load(without_tasks(declared)) | ({"tasks": {}} if has_tasks else {}))
    return seen | {("capability", name): value for name, value in _flattened(capabilities)}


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
    kept = {
        key: result[key] for key in ("content", "structuredContent", "isError") if result.get(key) not in (None, False)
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
                node[key] = sorted(node[key], key=json.dumps)
        for key in [key for key in ("required", "properties") if node.get(key) in ([], {})]:
            del node[key]

    for key in entry.keys() & {"inputSchema", "outputSchema"}:
        entry[key] = schemas.rewrite(codec.load(schemas.upgrade_tuples(entry[key])), tidy)
    if isinstance(entry.get("arguments"), list):
        entry["arguments"] = {str(at(argument, "name")): argument for argument in entry["arguments"]}
    return entry


def _flattened(capabilities: Json) -> Iterator[tuple[str, Any]]:
    for name, value in capabilities.items():
        if name not in ("experimental", "extensions"):
            yield name, {}
        for key, member in value.items() if isinstance(value, dict) else ():
            if member is not False:
                yield f"{name}.{key}", member


def _in_words(path: tuple[str, ...], was: Any, now: Any, hide: Callable[[str], str]) -> str:
    def shown(value: Any) -> str:
        text = hide(json.dumps(value, ensure_ascii=False))
        return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"

    place = hide(".".join(path)) or "it"
    if was is _ABSENT:
        return f"{place} was added: {shown(now)}" if path else "it was added"
    return f"{place} was removed" if now is _ABSENT else f"{place} was {shown(was)}, and is {shown(now)}"


def _keywords(path: tuple[str, ...]) -> tuple[str, ...]:
    """The path with each property's name as `_NAME`, since a property may be named like a keyword."""
    steps: list[str] = []
    for step in path:
        steps.append(_NAME if steps and steps[-1] in _NAMING else step)
    return tuple(steps)


def _leaves(path: tuple[str, ...], was: Any, now: Any) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if (
        isinstance(was, list)
        and isinstance(now, list)
        and len(was) == len(now)
        and all(isinstance(each, dict) for each in was + now)
    ):
        was, now = ({str(n): each for n, each in enumerate(side)} for side in (was, now))
    if path[-1:] == ("properties",) == _keywords(path)[-1:]:
        was, now = ({} if side is _ABSENT else side for side in (was, now))
    if isinstance(was, dict) and isinstance(now, dict):
        for key in dict.fromkeys([*was, *now]):
            yield from _leaves((*path, key), was.get(key, _ABSENT), now.get(key, _ABSENT))
    elif was != now or isinstance(was, bool) != isinstance(now, bool):
        yield path, was, now


def _breaks(kind: str, path: tuple[str, ...], was: Any, now: Any) -> bool:
    if kind == "call":
        return True
    if path[:1] == ("arguments",):
        named = now.values() if len(path) == 1 and isinstance(now, dict) else [now]
        return (
            (now is _ABSENT and len(path) < 3)
            or any(at(each, "required") for each in named)
            or (path[-1] == "required" and now is True)
        )
    if path[:1] == ("inputSchema",):
        return _narrows(path, was, now)
    # A caller is hurt by input that is narrower, and by output that is wider.
    if path[:1] == ("outputSchema",):
        return now is _ABSENT if len(path) == 1 or _keywords(path)[-1] == _NAME else _narrows(path, now, was)
    return path == ("mimeType",) and was is not _ABSENT


def _narrows(path: tuple[str, ...], was: Any, now: Any) -> bool:
    """Whether a value that was valid may be invalid now. What is not understood is taken to."""
    *above, keyword = _keywords(path)
    if keyword in _COSMETIC or keyword.startswith("x-"):
        return False
    if {"not", "if"} & set(above):
        return True
    if keyword == _NAME:
        return was is not _ABSENT
    if now is _ABSENT or (now is True and keyword.endswith("Properties")):
        return False
    before, after = (
        {json.dumps(each) for each in (side if isinstance(side, list) else [] if side is _ABSENT else [side])}
        for side in (was, now)
    )
    if keyword == "required":
        return not after <= before
    if keyword in ("enum", "type", "anyOf") and was is not _ABSENT:
        return not before <= after | ({'"integer"'} if keyword == "type" and '"number"' in after else set())
    if keyword in _LOWER_BOUNDS + _UPPER_BOUNDS and isinstance(was, int | float) and isinstance(now, int | float):
        return now > was if keyword in _LOWER_BOUNDS else now < was
    return True
