"""The mock server on stdin and stdout."""

import asyncio
import contextlib
import json
import sys
import threading
from typing import Any

from erabridge_compat.mock.request import Session
from erabridge_compat.mock.server import MockServer


def _lines_of_stdin() -> asyncio.Queue[bytes]:
    """An empty line is the end. The thread is a daemon with a reader of its own, so that it never holds up an exit."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def read() -> None:
        with contextlib.suppress(RuntimeError), open(sys.stdin.fileno(), "rb", closefd=False) as stdin:
            for line in stdin:
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()
    return lines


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
    lines = _lines_of_stdin()
    while line := await lines.get():
        if line.strip():
            running.add(task := asyncio.create_task(answer(line)))
            task.add_done_callback(running.discard)
    if running:
        await asyncio.wait(running, timeout=0.2)
