"""Log levels, which a legacy client sets for its session and a modern one for each request."""

from typing import Any

from erabridge_adapters.messages import INVALID_PARAMS, Message, RpcError

LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")


def checked_level(level: Any) -> str:
    if not isinstance(level, str) or level not in LEVELS:
        raise RpcError(INVALID_PARAMS, f"The log level must be one of {', '.join(LEVELS)}")
    return level


def covers(threshold: str | None, level: Any) -> bool:
    """Whether a listener at `threshold` hears `level`."""
    return threshold is not None and level in LEVELS and LEVELS.index(level) >= LEVELS.index(threshold)


def is_log(message: Message) -> bool:
    return message.method == "notifications/message"
