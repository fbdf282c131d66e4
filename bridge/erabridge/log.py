"""The bridge's log: one line on stderr for each event. structlog would do, but importing it slows the start."""

import contextlib
import json
import sys
import traceback
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from erabridge.redaction import printable, redacted

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

_LEVELS: tuple[Level, ...] = ("debug", "info", "warning", "error")
_shown = _LEVELS[1:]
_format: Format = "text"


def configure(level: Level = "info", format: Format = "text") -> None:
    global _shown, _format
    _shown, _format = _LEVELS[_LEVELS.index(level) :], format


def _write(level: Level, event: str, **details: object) -> None:
    if level in _shown:
        clean = redacted if _format == "json" else printable
        shown = {key: value if isinstance(value, int | float) else clean(str(value)) for key, value in details.items()}
        moment = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if _format == "json":
            line = json.dumps({"timestamp": moment, "level": level, "event": clean(event), **shown})
        else:
            pairs = (f"{key}={value!r}" if " " in str(value) else f"{key}={value}" for key, value in shown.items())
            line = " ".join((moment, f"[{level}]", clean(event), *pairs))
        with contextlib.suppress(OSError):  # A closed stderr must not stop the calls.
            sys.stderr.write(line + "\n")


debug, info, warning, error = (partial(_write, level) for level in _LEVELS)


def defect(cause: BaseException) -> None:
    error("a defect in erabridge", traceback="".join(traceback.format_exception(cause)))


def is_json() -> bool:
    return _format == "json"
