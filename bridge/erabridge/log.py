"""The bridge's log: structlog on stderr."""

import contextlib
import sys
import traceback
from functools import cache, partial
from typing import Any, Literal

from erabridge.redaction import printable, redacted

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

_LEVELS: tuple[Level, ...] = ("debug", "info", "warning", "error")
_shown = _LEVELS[1:]
_format: Format = "text"


def configure(level: Level = "info", format: Format = "text") -> None:
    global _shown, _format
    _shown, _format = _LEVELS[_LEVELS.index(level) :], format


@cache
def _logger(format: Format) -> Any:
    # Importing structlog takes as long as the rest of the start, and a quiet run never needs it.
    import structlog

    renderer = structlog.processors.JSONRenderer() if format == "json" else structlog.dev.ConsoleRenderer(colors=False)
    processors: list[Any] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), renderer]
    return structlog.wrap_logger(structlog.ReturnLogger(), processors, wrapper_class=structlog.BoundLogger)


def _write(level: Level, event: str, **details: object) -> None:
    if level in _shown:
        clean = redacted if _format == "json" else printable
        shown = {key: value if isinstance(value, int | float) else clean(str(value)) for key, value in details.items()}
        line = getattr(_logger(_format), level)(clean(event), **shown)
        with contextlib.suppress(OSError):  # A closed stderr must not stop the calls.
            sys.stderr.write(line + "\n")


debug, info, warning, error = (partial(_write, level) for level in _LEVELS)


def defect(cause: BaseException) -> None:
    error("a defect in erabridge", traceback="".join(traceback.format_exception(cause)))


def is_json() -> bool:
    return _format == "json"
