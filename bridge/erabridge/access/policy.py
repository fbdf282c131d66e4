"""What is denied is missing from lists, and refused before it reaches the server."""

import json
from typing import Any

from erabridge.access.audit import Audit
from erabridge.access.globs import Globs
from erabridge.access.screen import Filter
from erabridge.calls import Call, Origin, Serve
from erabridge.options import Options
from erabridge_adapters.codec import dig, fields, items
from erabridge_adapters.era import subscriptions
from erabridge_adapters.era.subscriptions import RESOURCES
from erabridge_adapters.messages import INVALID_PARAMS, INVALID_REQUEST, Message, RpcError, success
from erabridge_adapters.parsing import sniff_id

_URI_OF = {
    **dict.fromkeys(("resources/read", "resources/subscribe", "resources/unsubscribe"), ("uri",)),
    "completion/complete": ("ref", "uri"),
}
_LISTED = {
    "tools/list": ("tools", "name"),
    "resources/list": ("resources", "uri"),
    "resources/read": ("contents", "uri"),
}
_LISTED["resources/templates/list"] = ("resourceTemplates", "uriTemplate")
_JUDGED_KEYS = {key.casefold(): key for key in ("method", "params", "name", "uri", "ref", "notifications", RESOURCES)}
_LONGEST_NAME = 16_384


class Policy(Filter):
    """A stage for requests, and a filter for what comes back."""

    methods = (*_LISTED, subscriptions.LISTEN)

    def __init__(self, options: Options, audit: Audit | None) -> None:
        self._allowed, self._denied = Globs(options.allow_tools), Globs(options.deny_tools)
        self._denied_resources, self._audit = Globs(options.deny_resources), audit

    def stage(self, onward: Serve) -> Serve:
        def serve(call: Call) -> None:
            if (refusal := self._refusal(call.request)) is None:
                return onward(call)
            if self._audit is not None:
                self._audit.decided(call, "denied")
            raise RpcError(INVALID_PARAMS, refusal)

        return serve

    def request(self, request: Message, origin: Origin) -> Message:
        if request.method != subscriptions.LISTEN or RESOURCES not in (wanted := subscriptions.filter_of(request)):
            return request
        uris = list(filter(self._allows_uri, subscriptions.names_in(wanted, RESOURCES)))
        return request.with_params({"notifications": {**wanted, RESOURCES: uris}})

    def reply(self, reply: Message, request: Message, origin: Origin) -> Message:
        if reply.result is None or request.method not in _LISTED:
            return reply
        key, field = _LISTED[request.method]
        allows = self._allows_tool if key == "tools" else self._allows_uri
        if (entries := items(reply.result.get(key))) is None or not (key == "tools" or self._denied_resources):
            return reply
        return success({**reply.result, key: [entry for entry in entries if allows(dig(entry, field))]})

    def news(self, message: Message, origin: Origin) -> Message:
        if message.method == subscriptions.RESOURCE_UPDATED and not self._allows_uri(message.param("uri")):
            raise RpcError(INVALID_PARAMS, "denied")
        return message

    def _refusal(self, request: Message) -> str | None:
        if request.method == "tools/call":
            return (
                None if self._allows_tool(request.param("name")) else "This tool is not allowed by the bridge's policy"
            )
        path = _URI_OF.get(request.method)
        if (
            path is None
            or (path[0] == "ref" and request.param(*path) is None)
            or self._allows_uri(request.param(*path))
        ):
            return None
        return "This resource is not allowed by the bridge's policy"

    def _allows_tool(self, name: Any) -> bool:
        if not isinstance(name, str) or len(name) > _LONGEST_NAME or self._denied.may_match(name):
            return False
        return not self._allowed or self._allowed.match(name)

    def _allows_uri(self, uri: Any) -> bool:
        if not self._denied_resources:
            return True
        return isinstance(uri, str) and len(uri) <= _LONGEST_NAME and not self._denied_resources.may_match_uri(uri)


def refuse_ambiguity(data: bytes, messages: list[Message]) -> None:
    """A body is judged here and obeyed by the server, so both must read it the same way."""

    def refuse(why: str) -> RpcError:
        id = messages[0].id if len(messages) == 1 else sniff_id(data, reply=False)
        return RpcError(INVALID_REQUEST, f"The message could be read in two ways: {why}", id=id)

    def without_repeats(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) != len(pairs):
            raise refuse("an object has the same key twice")

    try:
        json.loads(data.decode("utf-8-sig"), object_pairs_hook=without_repeats, parse_int=len, parse_float=len)
    except UnicodeError:
        raise refuse("it is not UTF-8") from None
    for message in messages:
        params, method = message.params or {}, message.method
        # Go's parser, for one, takes "Name" for "name".
        for members in (params, fields(params.get("ref")) or {}, fields(params.get("notifications")) or {}):
            if any(_JUDGED_KEYS.get(key.casefold(), key) != key for key in members):
                raise refuse("a key differs from one of the protocol's only in letter case")
        if (plain := method.strip().casefold()) in (*_URI_OF, *Policy.methods, "tools/call") and (
            plain != method or message.id is None
        ):
            raise refuse(f"it resembles a {plain} request")
