"""No question that can be traced ever reaches a bystander, however calls interleave."""

import asyncio
import random

import pytest

from erabridge.route import attribution, habits, run, turns
from erabridge.upstream import connection
from erabridge_compat.client import result_of
from harness import MODERN, json_of, oblige

FATES = ["answers", "answers", "answers", "abandons", "cancels", "dawdles"]


@pytest.mark.parametrize("seed", range(8))
async def test_calls_that_ask_early_late_twice_or_never(lab, monkeypatch, seed):
    for module in (attribution, turns):
        monkeypatch.setattr(module, "TURN", 0.1)
    monkeypatch.setattr(run, "_GATHERING", 0.005)
    monkeypatch.setattr(habits, "_LONE_STREAK", 0 if seed % 2 else 1000)
    monkeypatch.setattr(attribution, "_SUSPICION", 0.1)
    monkeypatch.setattr(connection, "CANCEL_GRACE", 0.6)
    client, mock = await lab.pair(MODERN, "2025-06-18", asks=True, limits={"question_wait": 0.8})
    chance, asked = random.Random(seed), []

    async def live(name, start, tool, arguments, fate):
        await asyncio.sleep(start)
        params = {"name": tool, "arguments": arguments}
        call = client.start("tools/call", params)
        if fate == "cancels":
            await asyncio.wait([call.reply], timeout=0.1)
            await client.cancel(call)
            if not call.reply.done():
                return
        while (result := result_of(await call))["resultType"] == "input_required":
            asked.extend((name, question["params"]["message"]) for question in result["inputRequests"].values())
            if fate in ("abandons", "cancels"):
                return
            await asyncio.sleep(0.5 if fate == "dawdles" else 0)
            answers = {key: oblige(question) for key, question in result["inputRequests"].items()}
            call = client.start(
                "tools/call", {**params, "requestState": result["requestState"], "inputResponses": answers}
            )
        for answer in json_of(result) if tool == "ask" else ():
            assert answer.get("content", {"answer": name}) == {"answer": name}

    def plan(name):
        fate, after = chance.choice(FATES), chance.choice([0, 0, 0.03, 0.25])
        if chance.random() < 0.3:
            return name, chance.random() * 2, "wait", {"seconds": after, "tag": name}, fate
        kinds = chance.choice(["form", "form", "form,form", ""])
        arguments = {"about": name, "after": after, "kinds": kinds, "rounds": chance.choice([1, 2])}
        return name, chance.random() * 2, "ask", arguments | ({"patience": 0.3} if fate == "dawdles" else {}), fate

    await client.call("echo")
    await asyncio.gather(*(live(*plan(f"call {number}")) for number in range(20)))
    assert len(asked) >= 3
    assert [pair for pair in asked if pair[0] != pair[1]] == []
    runs = [params["arguments"]["about"] for params in mock.runs_of("ask")]
    assert len(runs) == len(set(runs))


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_tool_that_always_asks_one_thing_is_not_waited_for(lab, monkeypatch, transport):
    monkeypatch.setattr(habits, "_LONE_STREAK", 2)
    client, _ = await lab.pair(MODERN, "2025-06-18", transport, asks=True)
    for _ in range(2):
        await client.call("ask", rounds=2)
    monkeypatch.setattr(run, "_GATHERING", 3600)
    monkeypatch.setattr(turns, "TURN", 3600)
    results = await asyncio.gather(*(client.call("ask", about=str(n), rounds=2) for n in range(10)))
    assert [[answer["content"]["answer"] for answer in json_of(each)] for each in results] == [
        [str(n)] * 2 for n in range(10)
    ]


async def test_a_second_question_against_the_habit_stays_with_its_call_and_ends_the_habit(lab, monkeypatch):
    monkeypatch.setattr(habits, "_LONE_STREAK", 1)
    client, _ = await lab.pair(MODERN, "2025-06-18", asks=True)
    await client.call("ask")
    results = await asyncio.gather(*(client.call("ask", about=str(n), kinds="form,form") for n in range(5)))
    assert [[answer["content"]["answer"] for answer in json_of(each)] for each in results] == [
        [str(n)] * 2 for n in range(5)
    ]
    interim = result_of(await client.start("tools/call", {"name": "ask", "arguments": {"kinds": "form,form"}}))
    assert len(interim["inputRequests"]) == 2
