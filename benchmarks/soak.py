"""Mixed calls, questions and tasks, while servers are killed, streams are cut and clients vanish.

One bridge stands before each kind of server, with two callers who each have a client of either era. The exit status
is 1 if an invariant broke. The seed fixes the mix and the faults, though not how they interleave. 100,000 calls take
one to three minutes.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import msgspec
import psutil
import uvloop

import rig
from load import CAPABILITIES, LEGACY, MODERN, WITH_TASKS, HttpClient, answer, ids

SERVERS = [(era, transport) for era in ("legacy", "modern") for transport in ("stdio", "http")]
TOKENS = {name: f"the-token-that-{name}-has" for name in ("ada", "bob")}
MIX = {"echo": 76, "progress": 6, "wait": 6, "ask": 5, "job": 6, "table": 1}
CALLS_AT_ONCE = 4
PATIENCE = 90
"""Longer than any wait of the bridge's own, so a call that takes this long hangs."""
# What vanished clients leave behind must expire while we watch.
LIMITS = ["--limit", "idle=2s", "--limit", "answer-wait=3s"]
QUIET_AFTER = 5
"""Seconds in which an idle bridge closes its sessions and connections."""
MEMORY_SLACK = 8
"""In MB: the allocator and SQLite's cache keep some."""


class Soak:
    """One bridge, its server and its clients."""

    def __init__(self, era, transport, seed, folder):
        self.era, self.transport, self.title = era, transport, f"{era} {transport}"
        self.dice, self.fault_dice = (random.Random(f"{seed} {self.title} {use}") for use in ("calls", "faults"))
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.env = {"FEATURES": "1", "LEDGER": str(self.folder / "ledger"), "ERABRIDGE_STATE_DIR": str(self.folder)}
        self.outcomes, self.faults, self.breaches, self.succeeded = Counter(), Counter(), [], set()
        self.visits, self.server_life, self.called = {}, contextlib.AsyncExitStack(), asyncio.Event()
        self.left = 0

    async def run(self, calls, fault_every):
        async with self._bridge():
            # A task opens what stays open: the store.
            for revision in (MODERN, LEGACY):
                with contextlib.closing(self._client("ada", revision)) as client:
                    await client.open()
                    await self._outcome_of(client, "job", f"the first {revision} task")
            await asyncio.sleep(QUIET_AFTER)
            before = self._holdings()
            await self._phase(calls // 5, fault_every)
            warm = self.process.memory_info().rss / 1e6
            await self._phase(calls - calls // 5, fault_every)
            after, memory = await self._holdings_at_rest(before), self.process.memory_info().rss / 1e6
            if memory > warm + MEMORY_SLACK:
                self.breaches.append(f"memory grew from {warm:.0f} to {memory:.0f} MB")
            with contextlib.closing(self._client("bob", MODERN)) as client:
                if not await client.call():
                    self.breaches.append("the bridge does not serve after the soak")
        self._check_records()
        self.changes = [f"{a:.0f} → {b:.0f}" for a, b in zip((warm, *before), (memory, *after), strict=True)]

    @contextlib.asynccontextmanager
    async def _bridge(self):
        target = rig.server_command(self.era)
        (tokens := self.folder / "tokens").write_text("".join(f"{name} {token}\n" for name, token in TOKENS.items()))
        async with self.server_life:
            if self.transport == "http":
                self.server_port = rig.free_port()
                await self._start_server()
                target = f"http://127.0.0.1:{self.server_port}/mcp"
            self.port = rig.free_port()
            command = rig.erabridge("http", target, "--tokens", tokens, *LIMITS)(self.port)
            with (self.folder / "log").open("w") as log:
                async with rig.started(command, self.port, self.env, log) as self.process:
                    yield

    async def _start_server(self):
        await self.server_life.aclose()
        command = rig.server_command(self.era, self.server_port)
        self.server = await self.server_life.enter_async_context(rig.started(command, self.server_port, self.env))

    async def _phase(self, calls, fault_every):
        self.left = calls
        async with asyncio.TaskGroup() as group:
            group.create_task(self._cause_faults(fault_every))
            for name in TOKENS:
                for revision in (MODERN, LEGACY):
                    group.create_task(self._keep_visiting(name, revision))

    async def _cause_faults(self, every):
        faults = [self._kill_server, self._vanish, *([self._cut_streams] if self.transport == "http" else [])]
        for due in range(self.left - every // 2, 0, -every):
            while self.left > due:
                self.called.clear()
                await self.called.wait()
            fault = faults[self.faults.total() % len(faults)]
            self.faults[fault.__name__] += 1
            await fault()

    async def _kill_server(self):
        if self.transport == "http":
            await self._start_server()
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            if servers := [each for each in self.process.children() if "server.js" in " ".join(each.cmdline())]:
                self.fault_dice.choice(servers).kill()

    async def _cut_streams(self):
        self.server.send_signal(signal.SIGUSR2)

    async def _vanish(self):
        self.fault_dice.choice(list(self.visits.values())).cancel()

    def _client(self, name, revision):
        capabilities = WITH_TASKS if revision == MODERN else CAPABILITIES
        client = HttpClient(self.port, revision, token=TOKENS[name], capabilities=capabilities)

        def check_it_is_ours(message):
            params = msgspec.json.decode(message.params or b"{}")
            about = params.get("message") or params.get("progressToken")
            if about is not None and not about.startswith(f"{name} {id(client)} "):
                self.breaches.append(f"{message.method} about {about!r} reached another client")

        client.on_message = check_it_is_ours
        return client

    async def _keep_visiting(self, name, revision):
        while self.left > 0:
            visit = self.visits[name, revision] = asyncio.create_task(self._visit(name, revision))
            await asyncio.wait([visit])
            if not visit.cancelled():
                visit.result()

    async def _visit(self, name, revision):
        """One client's life. It ends without a word: no cancel and no DELETE."""

        async def keep_calling():
            while self.left > 0 and client.status != 404:
                self.left -= 1
                self.called.set()
                if await self._call(client, name, *self.dice.choices(list(MIX), MIX.values())) == "error":
                    await asyncio.sleep(0.05)  # Or else an outage would use up the calls.

        with contextlib.closing(self._client(name, revision)) as client:
            try:
                async with asyncio.timeout(PATIENCE):
                    await client.open()
                if revision == LEGACY and client.status != 202:
                    await asyncio.sleep(0.05)
                    return
                await asyncio.gather(*(keep_calling() for _ in range(CALLS_AT_ONCE)))
            finally:
                if client.strays or client.unanswered:
                    self.breaches.append(f"{client.strays} stray replies, and {client.unanswered} requests had none")

    async def _call(self, client, name, tool):
        text, outcome = f"{name} {id(client)} {next(ids)}", "abandoned"
        try:
            async with asyncio.timeout(PATIENCE):
                outcome = await self._outcome_of(client, tool, text)
        except TimeoutError:
            outcome = "hung"
        finally:
            self.outcomes[outcome] += 1
        if outcome == "correct":
            self.succeeded.add(text)
            self.outcomes[tool] += 1
        elif outcome not in ("error", "abandoned"):
            self.breaches.append(f"a {client.revision} call of {tool}: {outcome}")
        return outcome

    async def _outcome_of(self, client, tool, text):
        params = {"name": tool, "arguments": {"text": text, "size": self.dice.randint(1, 20)}}
        params |= {"_meta": {"progressToken": text}} if tool == "progress" else {}
        params |= {"task": {}} if tool == "job" and client.revision == LEGACY else {}
        result = await client.request("tools/call", dict(params))
        if result and result.input_requests:
            if any(asked["params"]["message"] != text for asked in result.input_requests.values()):
                return "it got a bystander's question"
            if self.dice.random() < 0.02:
                return "abandoned"
            state = {"requestState": result.request_state} if result.request_state else {}
            answers = dict.fromkeys(result.input_requests, answer(text))
            result = await client.request("tools/call", {**params, **state, "inputResponses": answers})
        if result and result.task:
            result = await client.request("tasks/result", {"taskId": result.task.task_id})
        elif result and (task := result.task_id):
            while result and result.status == "working":
                await asyncio.sleep(0.01)
                result = await client.request("tasks/get", {"taskId": task})
            result = result and result.result
        if result is None or result.is_error:
            return "error"
        return "correct" if result.text == text else f"its reply was {result}"

    def _holdings(self):
        return self.process.num_fds(), len(self.process.children(recursive=True))

    async def _holdings_at_rest(self, before):
        try:
            async with asyncio.timeout(PATIENCE / 3):
                while any(now > then for now, then in zip(self._holdings(), before, strict=True)):
                    await asyncio.sleep(0.1)
        except TimeoutError:
            self.breaches.append(f"descriptors and processes were {before}, and stay at {self._holdings()}")
        return self._holdings()

    def _check_records(self):
        runs = Counter((self.folder / "ledger").read_text().splitlines())
        self.breaches += [f"{text!r} ran {count} times" for text, count in runs.items() if count > 1]
        self.breaches += [f"{text!r} has a result, and never ran" for text in self.succeeded - runs.keys()]
        if self.outcomes["correct"] < self.outcomes["error"] or not all(self.outcomes[tool] for tool in MIX):
            self.breaches.append(f"too few calls succeeded to show anything: {dict(self.outcomes)}")
        if "Traceback" in (log := (self.folder / "log").read_text()):
            self.breaches.append(f"the bridge logged a defect: {log[log.index('Traceback') :][:3000]}")


async def main(options):
    servers = [server for server in SERVERS if options.only in " ".join(server)]
    with tempfile.TemporaryDirectory() as folder:
        soaks = [Soak(*server, options.seed, folder) for server in servers]
        async with asyncio.TaskGroup() as group:
            for soak in soaks:
                group.create_task(soak.run(options.calls // len(soaks), options.fault_every))
    outcomes = ("correct", "ask", "job", "error", "abandoned")
    rig.table(
        [
            "server",
            "correct",
            "of them questions",
            "and tasks",
            "errors",
            "abandoned",
            "faults",
            "MB",
            "descriptors",
            "processes",
        ],
        [
            [soak.title, *(soak.outcomes[name] for name in outcomes), soak.faults.total(), *soak.changes]
            for soak in soaks
        ],
    )
    breaches = Counter(f"{soak.title}: {breach}" for soak in soaks for breach in soak.breaches)
    for breach, count in breaches.most_common(20):
        print(f"BROKEN ({count}) {breach}")
    if not breaches:
        print("Every invariant held.")
    return not breaches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--fault-every", type=int, default=500, help="calls to one bridge between two faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="only the servers with these words, such as 'legacy stdio'")
    arguments = parser.parse_args()
    with rig.report():
        held = uvloop.run(main(arguments))
    sys.exit(0 if held else 1)
