"""`erabridge diff`: what differs between two servers, once their revisions' own differences are set aside."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from erabridge_compat.diff.changes import ABSENT, Path, breaks, changes
from erabridge_compat.diff.snapshot import lacks_tool, snapshot
from erabridge_compat.subject import CannotRunError, Subject

_LONGEST_SHOWN = 120


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    change: str
    breaks: bool


async def compare(old: Subject, new: Subject) -> list[Difference]:
    # One after the other, since two versions of a server may not be able to run at once.
    for subject in (old, new):
        await subject.find_revisions(newest_only=True)
    revisions = {next(iter(subject.greetings)) for subject in (old, new)}
    before, after = await snapshot(old, revisions), await snapshot(new, revisions)

    def hide(text: str) -> str:
        return new.hide_secrets(old.hide_secrets(text))

    for number, call in enumerate(old.calls, 1):
        if call.expect == "result" and all(lacks_tool(seen, number, call) for seen in (before, after)):
            raise CannotRunError(f"neither server has the tool {call.name!r}, so its calls cannot be compared")
    return [
        Difference(kind, hide(name), _in_words(*change, hide), breaks(kind, *change))
        for kind, name in dict.fromkeys([*before, *after])
        for change in changes(before.get((kind, name), ABSENT), after.get((kind, name), ABSENT))
    ]


def _in_words(path: Path, was: Any, now: Any, hide: Callable[[str], str]) -> str:
    def shown(value: Any) -> str:
        text = hide(json.dumps(value, ensure_ascii=False))
        return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"

    place = hide(".".join(path)) or "it"
    if was is ABSENT:
        return f"{place} was added: {shown(now)}" if path else "it was added"
    return f"{place} was removed" if now is ABSENT else f"{place} was {shown(was)}, and is {shown(now)}"
