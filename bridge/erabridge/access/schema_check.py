"""Judges a value by a JSON Schema. Run as a module, it is a worker that does so for each pair of lines on its input."""

import json
import sys
from functools import lru_cache
from itertools import islice
from typing import Any

import jsonschema_rs

from erabridge_adapters import codec, schemas

DEEPEST, MOST_SUBSCHEMAS = 64, 10_000

_MOST_FAULTS, _LONGEST_FAULT = 8, 300
_DIALECTS: dict[str, Any] = {
    "json-schema.org/draft/2020-12/schema": jsonschema_rs.Draft202012Validator,
    "json-schema.org/draft/2019-09/schema": jsonschema_rs.Draft201909Validator,
    "json-schema.org/draft-07/schema": jsonschema_rs.Draft7Validator,
    "json-schema.org/draft-06/schema": jsonschema_rs.Draft6Validator,
    "json-schema.org/draft-04/schema": jsonschema_rs.Draft4Validator,
}


def judge(schema: bytes, value: bytes) -> dict[str, Any]:
    """Gives `faults`, a list in words, or else `unusable`, which says what is wrong with the schema."""
    if isinstance(validator := _compiled(schema), str):
        return {"unusable": validator}
    try:
        instance = codec.load(codec.Raw(value))
        if b"\\ud" in value.lower():  # The validator takes no half of a surrogate pair.
            instance = json.loads(json.dumps(instance, ensure_ascii=False).encode(errors="replace"))
        errors = [] if validator.is_valid(instance) else list(islice(validator.iter_errors(instance), _MOST_FAULTS))
    except (ValueError, RecursionError) as error:
        return {"faults": [f"the value cannot be checked: {error}"]}
    return {
        "faults": [f"at /{'/'.join(map(str, error.instance_path))}: {_shortened(error.message)}" for error in errors]
    }


@lru_cache(maxsize=4096)
def _compiled(source: bytes) -> Any:
    try:
        schema = codec.load(codec.Raw(source))
        dialect = codec.dig(schema, "$schema")
        kind = (
            _DIALECTS.get(str(dialect).partition("://")[2].rstrip("#"))
            if dialect is not None
            else jsonschema_rs.Draft202012Validator
        )
        if kind is None:
            return f"its dialect {_shortened(repr(dialect))} is not supported"
        if problem := _too_large(schema):
            return problem
        return kind(schema if dialect is not None else codec.load(schemas.upgrade_tuples(schema)), offline=True)
    except jsonschema_rs.ValidationError as error:
        return _shortened(error.message)
    except (jsonschema_rs.ReferencingError, ValueError, RecursionError) as error:
        return _shortened(str(error))


def _too_large(schema: Any) -> str | None:
    depths: list[int] = []
    schemas.rewrite(schema, lambda node, path: depths.append(len(path)))
    if max(depths, default=0) > 2 * DEEPEST:
        return f"it is nested deeper than {DEEPEST} levels"
    return f"it has over {MOST_SUBSCHEMAS} subschemas" if len(depths) > MOST_SUBSCHEMAS else None


def _shortened(words: str) -> str:
    """A message quotes the value first, and says what is wrong with it last."""
    half = _LONGEST_FAULT // 2
    return words if len(words) <= _LONGEST_FAULT else f"{words[:half]} … {words[-half:]}"


if __name__ == "__main__":
    print(flush=True)
    while schema_line := sys.stdin.buffer.readline():
        print(json.dumps(judge(schema_line, sys.stdin.buffer.readline())), flush=True)
