"""Walking and rewriting the JSON Schemas of tools."""

import re
from collections.abc import Callable
from typing import Any

from erabridge_adapters.codec import Fields, fields, items, mentions, string

Path = tuple[str, ...]

_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_SUBSCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_TUPLE = re.compile(rb'"items"\s*:\s*\[')


def rewrite(schema: Any, visit: Callable[[Fields, Path], None], path: Path = ()) -> Any:
    """A copy of a schema after `visit` has seen, and perhaps edited, each subschema, innermost first."""
    if (node := fields(schema)) is None:
        return schema
    for key, value in node.items():
        if key in _NAMED_SUBSCHEMAS and (members := fields(value)) is not None:
            node[key] = {name: rewrite(member, visit, (*path, key, name)) for name, member in members.items()}
        elif key in _SUBSCHEMAS and (elements := items(value)) is not None:
            node[key] = [rewrite(element, visit, (*path, key, str(n))) for n, element in enumerate(elements)]
        elif key in _SUBSCHEMAS:
            node[key] = rewrite(value, visit, (*path, key))
    visit(node, path)
    return node


def nested_under(schema: Any, name: str) -> Fields:
    """An object schema whose one property is the given schema, with its local references still resolving."""
    outer: Fields = {"type": "object", "required": [name]}
    own_bases: set[Path] = set()

    def find_base(node: Fields, path: Path) -> None:
        if not (string(node.get("$id")) or "#").startswith("#"):
            own_bases.add(path)

    def follow(node: Fields, path: Path) -> None:
        reference = string(node.get("$ref")) or ""
        if (reference == "#" or reference.startswith("#/")) and own_bases.isdisjoint(
            path[:end] for end in range(len(path) + 1)
        ):
            node["$ref"] = f"#/properties/{name}{reference[1:]}"
        if not path and "$schema" in node:
            outer["$schema"] = node.pop("$schema")

    rewrite(schema, find_base)
    outer["properties"] = {name: rewrite(schema, follow)}
    return outer


def may_have_tuples(value: Any) -> bool:
    return mentions(value, _TUPLE)


def upgrade_tuples(schema: Any) -> Any:
    """A draft-07 schema with `"items": [A, B]` in 2020-12's words. Any other schema is returned as it is."""
    if not may_have_tuples(schema):
        return schema
    tuples: set[Path] = set()
    rewrite(schema, lambda node, path: None if items(node.get("items")) is None else tuples.add(path))

    def upgrade(node: Fields, path: Path) -> None:
        if path in tuples:
            node["prefixItems"] = node.pop("items")
            if "additionalItems" in node:
                node["items"] = node.pop("additionalItems")
        for name, dependency in (fields(node.pop("dependencies", None)) or {}).items():
            keyword = "dependentSchemas" if items(dependency) is None else "dependentRequired"
            node[keyword] = {**(fields(node.get(keyword)) or {}), name: dependency}
        if (reference := string(node.get("$ref")) or "").startswith("#/"):
            node["$ref"] = _moved_pointer(reference, tuples)
        if (anchor := string(node.get("$id")) or "").startswith("#"):
            node["$anchor"] = anchor[1:]
            del node["$id"]
        if "$schema" in node:
            node["$schema"] = "https://json-schema.org/draft/2020-12/schema"

    return rewrite(schema, upgrade) if tuples else schema


def _moved_pointer(reference: str, tuples: set[Path]) -> str:
    steps = reference.split("/")[1:]
    path = tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)
    renamed = {"items": "prefixItems", "additionalItems": "items"}
    return "#/" + "/".join(renamed.get(step, step) if path[:n] in tuples else step for n, step in enumerate(steps))
