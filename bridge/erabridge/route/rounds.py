"""Speaks to a modern server for a client that wants only the final result."""

import asyncio

from erabridge.awaiting import ask_client
from erabridge.calls import Call
from erabridge.limits import Limits
from erabridge.route.tasks.modern_source import ModernTask, Send
from erabridge.route.tasks.task import Task
from erabridge_adapters.codec import load
from erabridge_adapters.era import questions
from erabridge_adapters.era.tasks import Report
from erabridge_adapters.messages import INTERNAL_ERROR, Message, RpcError

_PAUSE_BETWEEN_SILENT_ROUNDS = 0.05


class RisingProgress:
    """Each round may count from the start, but to a legacy client they are one request, whose progress must rise."""

    _reached = float("-inf")

    def admits(self, notification: Message) -> bool:
        progress = notification.param("progress") if notification.method == "notifications/progress" else None
        if isinstance(progress, int | float):
            if progress <= self._reached:
                return False
            self._reached = progress
        return True


def is_interim(reply: Message) -> bool:
    return reply.result is not None and load(reply.result.get("resultType")) in ("input_required", "task")


async def final_reply(send: Send, original: Message, reply: Message, audience: Call, limits: Limits) -> Message:
    """Put each round of questions to `audience` and retry, and wait for a task if the server makes one."""
    rounds = 0
    while reply.result is not None and load(reply.result.get("resultType")) == "input_required":
        if (rounds := rounds + 1) > limits.rounds:
            raise limits.reached("rounds")
        if not (asked := questions.questions_in(reply.result)):
            await asyncio.sleep(_PAUSE_BETWEEN_SILENT_ROUNDS)
        answers = {}
        for key, answer in zip(asked, await ask_client(audience, list(asked.values())), strict=True):
            if answer.result is None:
                raise questions.unanswered(asked[key], answer)
            answers[key] = answer.result
        reply = await send(questions.retry_of(original, reply.result, answers), audience)
    if not is_interim(reply):
        return reply
    if original.method != "tools/call":
        raise RpcError(INTERNAL_ERROR, f"The server answered {original.method} with a task, which only a tool may do")
    source = ModernTask(send, Report.read(reply.result), audience.origin.envelope.introduction, limits.outage_wait)
    return (await (audience.follow(source) if isinstance(audience, Task) else source.follow(audience))).reply
