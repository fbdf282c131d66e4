"""The bridge holds questions and tasks in the newest revision, until it knows which modern client gets them."""

from collections.abc import Mapping

from erabridge.calls import Call, Caller, Origin
from erabridge_adapters.chain import Chain
from erabridge_adapters.codec import Fields
from erabridge_adapters.era import keys, questions
from erabridge_adapters.era.envelope import Envelope
from erabridge_adapters.messages import Message, request, result_of, success
from erabridge_adapters.revisions import NEWEST_MODERN


def newest_origin(caller: Caller, meta: Fields) -> Origin:
    """For a client of any modern revision, in whose name the bridge goes on."""
    return Origin(caller, NEWEST_MODERN, Envelope({**meta, keys.VERSION: NEWEST_MODERN.name}))


def for_client_of(call: Call, holder: Fields) -> Fields:
    """What holds `inputRequests`, or a task's `result` or `error`, in a call's revision."""
    return result_of(Chain(call.origin.revision, NEWEST_MODERN).to_client(success(holder), request("tasks/get")))


def answers_of(call: Call, asked: Mapping[str, Message]) -> dict[str, Fields]:
    converted = Chain(call.origin.revision, NEWEST_MODERN).to_server(request("tasks/update", call.request.params))
    return questions.answers_in(converted, asked)
