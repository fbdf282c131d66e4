"""A legacy server's error -32042, "open these pages first", as questions to the client."""

import asyncio
from collections.abc import Callable

from erabridge.awaiting import ask_client
from erabridge.background import within
from erabridge.calls import Call
from erabridge_adapters.chain import Chain
from erabridge_adapters.codec import dig, text
from erabridge_adapters.era.errors import URL_ELICITATION_REQUIRED
from erabridge_adapters.era.questions import url_questions_in
from erabridge_adapters.messages import Message, failure

COMPLETE = "notifications/elicitation/complete"


class UrlQuestions:
    def __init__(self, wait: float) -> None:
        self._wait = wait
        self._awaited: list[tuple[set[str], asyncio.Event]] = []

    def __bool__(self) -> bool:
        return bool(self._awaited)

    def completed(self, notification: Message) -> None:
        for open_ids, all_done in self._awaited:
            open_ids.discard(text(notification.param("elicitationId")))
            if not open_ids:
                all_done.set()

    async def ask(
        self, call: Call, refusal: Message, chain: Chain, send_anew: Callable[[Call], None]
    ) -> Message | None:
        asked = url_questions_in(refusal)
        entry = ({text(question.param("elicitationId")) for question in asked}, asyncio.Event())
        self._awaited.append(entry)
        try:
            answers = await ask_client(call, [chain.to_client(question) for question in asked])
            if any(dig(answer.result, "action") != "accept" for answer in answers):
                words = f"The user did not agree to open the server's page, so nothing was done: {refusal.complaint}"
                return chain.to_client(failure(URL_ELICITATION_REQUIRED, words), call.request)
            # The server need not say when the user is done, so the request goes anew in any case.
            await within(self._wait, entry[1].wait())
        finally:
            self._awaited.remove(entry)
        send_anew(call)
        return None
