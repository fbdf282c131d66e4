"""Logs and other notifications that belong to a request but do not say which."""

from collections.abc import Iterable

from erabridge import log
from erabridge.calls import Call
from erabridge_adapters.codec import text
from erabridge_adapters.era import logs, subscriptions
from erabridge_adapters.messages import Message

_LONGEST_LOGGED = 2000


def deliver_notice(message: Message, candidates: Iterable[Call], one_client: bool) -> None:
    """Give a notification to the request that caused it. If that is not known for sure, it goes to the bridge's log."""
    is_log, level = logs.is_log(message), message.param("level")
    is_change = message.method in subscriptions.FILTER_OF or message.method == subscriptions.RESOURCE_UPDATED
    thresholds = {each for each in logs.LEVELS if logs.covers(each, level)} if is_log else None
    if not is_change and (call := _any_of_equals(candidates, one_client, thresholds)):
        call.emit(message)
    elif is_log:
        write = log.debug if level == "debug" else log.info
        write(text((message.params or {}).get("data"))[:_LONGEST_LOGGED], source="server", severity=level)
    else:
        log.debug("a notification belongs to no request", method=message.method)


def _any_of_equals(candidates: Iterable[Call], one_client: bool, log_levels: set[str] | None) -> Call | None:
    """Where all candidates are one client's and all want a notification, it does not matter which gets it."""
    first = None
    for call in candidates:
        first = first or call
        is_wanted = log_levels is None or call.origin.envelope.log_level in log_levels
        if not is_wanted or not (one_client or call.origin is first.origin):
            return None
    return first
