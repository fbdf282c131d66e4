"""The mock server on stdin and stdout."""

import asyncio
import json
import sys
from typing import Any

from erabridge_compat.mock.request import Session
from erabridge_compat.mock.server import MockServer


async def serve_stdio(server: MockServer) -> None:
    def write(message: Any) -> None:
        sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
        sys.stdout.buffer.flush()

    async def answer(line: bytes) -> None:
        if (reply := await server.receive(line, session, write)) is not None:
            write(reply)

    session = Session(write)
    server.sessions.add(session)
    running: set[asyncio.Task[None]] = set()
    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        if line.strip():
            running.add(task := asyncio.create_task(answer(line)))
            task.add_done_callback(running.discard)
    if running:
        await asyncio.wait(running, timeout=0.2)
