"""Elicitation forms with titled choices, multi-selects and defaults, for clients that have only the plain fields."""

from typing import Any

from erabridge_adapters.codec import Fields, dig, fields, items, load, text
from erabridge_adapters.messages import INVALID_PARAMS, RpcError


def simplify(schema: Fields) -> None:
    properties = fields(schema.get("properties")) or {}
    checkboxes = _checkboxes(properties)
    simple: Fields = {}
    for name, value in properties.items():
        field = fields(value) or {}
        if name in checkboxes:
            ticked = _defaults(field)
            for key, (choice, label) in checkboxes[name].items():
                simple[key] = _checkbox(name, field, label, is_ticked=text(choice) in ticked)
        else:
            simple[name] = _plain_field(field)
    schema["properties"] = simple
    if checkboxes and "required" in schema:
        schema["required"] = [name for name in _list(schema, "required") if name not in list(checkboxes)]


def restore_answer(schema: Fields, content: Fields) -> Fields:
    """The answer to the simplified form, as an answer to `schema`."""
    properties = fields(schema.get("properties")) or {}
    checkboxes = _checkboxes(properties)
    for name, value in properties.items():
        field = fields(value) or {}
        if name in checkboxes:
            ticks = [(choice, load(content.pop(key, None))) for key, (choice, _) in checkboxes[name].items()]
            default = _defaults(field)
            chosen = [choice for choice, tick in ticks if tick is True or (tick is None and text(choice) in default)]
            if chosen or name in _list(schema, "required") or default:
                content[name] = _within_bounds(name, field, chosen)
        elif name not in content and "default" in field:
            content[name] = field["default"]
    return content


def _list(field: Any, key: str) -> list[Any]:
    return items(dig(field, key)) or []


def _defaults(field: Fields) -> set[str]:
    return set(map(text, _list(field, "default")))


def _choices(field: Any) -> list[tuple[Any, Any]]:
    if titled := _list(field, "oneOf") or _list(field, "anyOf"):
        return [(dig(choice, "const"), dig(choice, "title") or dig(choice, "const")) for choice in titled]
    return [(choice, choice) for choice in _list(field, "enum")]


def _checkboxes(properties: Fields) -> dict[str, dict[str, tuple[Any, Any]]]:
    """For each multi-select, its choices and their labels under names that no other field has."""
    taken = set(properties)
    found: dict[str, dict[str, tuple[Any, Any]]] = {}
    for name, field in properties.items():
        if dig(field, "type") == "array":
            found[name] = {}
            for choice, label in _choices(dig(field, "items")):
                key = f"{name}.{choice}"
                while key in taken:
                    key += "_"
                taken.add(key)
                found[name][key] = (choice, label)
    return found


def _checkbox(name: str, field: Fields, label: Any, *, is_ticked: bool) -> Fields:
    title = f"{dig(field, 'title') or name}: {label}"
    box = {"type": "boolean", "title": title, "default": is_ticked}
    notes = [dig(field, "description"), _bounds_in_words(field)]
    return box | ({"description": " ".join(str(note) for note in notes if note)} if any(notes) else {})


def _plain_field(field: Fields) -> Fields:
    if "oneOf" in field:
        choices = _choices(field)
        del field["oneOf"]
        field |= {"enum": [choice for choice, _ in choices], "enumNames": [label for _, label in choices]}
    if "default" in field and dig(field, "type") != "boolean":
        field["description"] = f"{dig(field, 'description') or ''} (default: {text(field['default'])})".lstrip()
    return field


def _bounds_in_words(field: Fields) -> str:
    named = (("at least", dig(field, "minItems")), ("at most", dig(field, "maxItems")))
    bounds = [f"{words} {count}" for words, count in named if count is not None]
    return f"Choose {' and '.join(bounds)}." if bounds else ""


def _within_bounds(name: str, field: Fields, chosen: list[Any]) -> list[Any]:
    fewest, most = dig(field, "minItems"), dig(field, "maxItems")
    if (isinstance(fewest, int) and len(chosen) < fewest) or (isinstance(most, int) and len(chosen) > most):
        raise RpcError(INVALID_PARAMS, f"The user chose {len(chosen)} for {name!r}. {_bounds_in_words(field)}")
    return chosen
