"""`--confirm-tool`: the user is asked before a tool runs."""

import json
from collections.abc import Sequence

from erabridge.access.audit import Audit
from erabridge.access.globs import Globs
from erabridge.awaiting import ask_client, serve_later
from erabridge.calls import Call, Serve
from erabridge.redaction import inert
from erabridge_adapters.codec import dig
from erabridge_adapters.era import errors, questions
from erabridge_adapters.messages import INVALID_REQUEST, Message, RpcError, request, tool_error


class Confirmation:
    def __init__(self, globs: Sequence[str], audit: Audit | None, onward: Serve, approved: Serve) -> None:
        self._globs, self._audit, self._onward, self._approved = Globs(globs), audit, onward, approved

    def serve(self, call: Call) -> None:
        request = call.request
        # The sealing further on admits only a state from an earlier round of this very request, which was confirmed.
        if request.method != "tools/call" or request.param("requestState") is not None:
            self._onward(call)
        # A server in JavaScript may take ["delete"] for "delete".
        elif not isinstance(name := request.param("name"), str) or self._globs.may_match(name):
            serve_later(call, self._confirm(call))
        else:
            self._onward(call)

    async def _confirm(self, call: Call) -> Message | None:
        name, origin = json.dumps(call.request.param("name")), call.origin
        question = _question(name, call.request.param("arguments"))
        if lacking := questions.undeclared(question, origin.envelope.capabilities):
            self._decided(call, "cannot confirm")
            if origin.client is None:
                raise errors.missing_capability(lacking)
            raise RpcError(
                INVALID_REQUEST, f"The tool {name} needs the user's approval, and this client has no elicitation"
            )
        [answer] = await ask_client(call, [question])
        if dig(answer.result, "action") != "accept":
            self._decided(call, "declined")
            if "task" in (call.request.params or ()) and origin.client is not None:
                raise RpcError(INVALID_REQUEST, f"The user did not approve the tool {name}")
            return tool_error(
                f"The user did not approve the tool {name}, so it was not run.", modern=origin.client is None
            )
        self._decided(call, "confirmed")
        self._approved(call)
        return None

    def _decided(self, call: Call, decision: str) -> None:
        if self._audit is not None:
            self._audit.decided(call, decision)


def _question(name: str, arguments: object) -> Message:
    # Nothing is left out, since the user approves all of it.
    shown = inert(json.dumps(arguments or {}, ensure_ascii=False))
    form = {"type": "object", "properties": {}}
    return request("elicitation/create", {"message": f"Run the tool {name} with {shown}?", "requestedSchema": form})
