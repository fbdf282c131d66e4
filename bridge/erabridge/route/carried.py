"""The bridge holds questions in the newest revision, until it knows which modern client gets them."""

from collections.abc import Mapping

from erabridge.calls import Call
from erabridge_adapters.chain import Chain
from erabridge_adapters.codec import Fields
from erabridge_adapters.era import questions
from erabridge_adapters.messages import Message, request, result_of, success
from erabridge_adapters.revisions import NEWEST_MODERN

_CARRIER = "tasks/update"
"""It carries nothing else, so nothing else is converted."""


def with_questions_for(call: Call, holder: Fields) -> Fields:
    return result_of(Chain(call.origin.revision, NEWEST_MODERN).to_client(success(holder), request(_CARRIER)))


def answers_of(call: Call, asked: Mapping[str, Message]) -> dict[str, Fields]:
    converted = Chain(call.origin.revision, NEWEST_MODERN).to_server(request(_CARRIER, call.request.params))
    return questions.answers_in(converted, asked)
