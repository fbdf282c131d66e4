"""Logs and other notifications that belong to a request but do not say which."""

from collections.abc import Collection

from erabridge import log
from erabridge.calls import Call
from erabridge_adapters.codec import text
from erabridge_adapters.era import logs, subscriptions
from erabridge_adapters.messages import Message

_LONGEST_LOGGED = 2000


def deliver_notice(message: Message, candidates: Collection[Call], one_client: bool) -> None:
    """Give a notification to the request that caused it. If that is not known for sure, it goes to the bridge's log."""
    is_log, level = logs.is_log(message), message.param("level")
    first = next(iter(candidates), None)
    # Where all candidates are one client's and all want it, it does not matter on whose stream it arrives.
    if (
        first is not None
        and message.method not in subscriptions.FILTER_OF
        and message.method != subscriptions.RESOURCE_UPDATED
        and all(one_client or call.origin is first.origin for call in candidates)
        and all(not is_log or logs.covers(call.origin.envelope.log_level, level) for call in candidates)
    ):
        first.emit(message)
    elif is_log:
        write = log.debug if level == "debug" else log.info
        write(text((message.params or {}).get("data"))[:_LONGEST_LOGGED], source="server", severity=level)
    else:
        log.debug("a notification belongs to no request", method=message.method)
