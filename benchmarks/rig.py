"""Starts bridges and servers for a benchmark, and measures their processes."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from load import HttpClient, StdioClient

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "bridge/tests"))
ERABRIDGE = str(Path(sys.executable).with_name("erabridge"))
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def server_command(era, *port):
    return ["node", str(HERE / "server.js"), era, *map(str, port)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def listening(port):
    async with asyncio.timeout(60):
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            await asyncio.sleep(0.002)


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


@contextlib.asynccontextmanager
async def started(command, port, env=None):
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, env={**os.environ, **(env or {})}, **QUIET
    ) as child:
        try:
            process = psutil.Process(child.pid)
            await listening(port)
            yield process
        finally:
            end(process)


@contextlib.asynccontextmanager
async def http_server(era, env=None):
    async with started(server_command(era, port := free_port()), port, env):
        yield f"http://127.0.0.1:{port}/mcp"


class Bridge:
    """A running bridge, and a client that has had its first answer from it."""

    def __init__(self, process, client, began, port=None):
        self.process, self.client, self.port = process, client, port
        self.start_seconds = time.perf_counter() - began

    def _own_processes(self):
        return [
            self.process,
            *(each for each in self.process.children(True) if "server.js" not in " ".join(each.cmdline())),
        ]

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in self._own_processes())

    def megabytes(self):
        return sum(each.memory_info().rss for each in self._own_processes()) / 1e6


@contextlib.asynccontextmanager
async def bridge(command, front, revision, env=None, **options):
    """`command` gives the arguments for a port, which a stdio front ignores."""
    async with contextlib.AsyncExitStack() as stack:
        env = {"ERABRIDGE_STATE_DIR": stack.enter_context(tempfile.TemporaryDirectory()), **(env or {})}
        port, began = free_port(), time.perf_counter()
        if front == "http":
            process = await stack.enter_async_context(started(command(port), port, env))
            client = HttpClient(port, revision, **options)
        else:
            transport, client = await asyncio.get_running_loop().subprocess_exec(
                lambda: StdioClient(revision, **options),
                *command(port),
                stderr=subprocess.DEVNULL,
                env={**os.environ, **env},
            )
            stack.callback(transport.close)
            stack.callback(end, process := psutil.Process(transport.get_pid()))
        stack.callback(client.close)
        async with asyncio.timeout(30):
            await client.open()
            if not await client.call():
                raise ConnectionError("the first call got no correct reply")
        yield Bridge(process, client, began, port)


def erabridge(front, target, *flags):
    server = [] if target is None else [target] if isinstance(target, str) else ["--", *target]
    return lambda port: [
        ERABRIDGE,
        *(["serve", "--port", str(port)] if front == "http" else ["run"]),
        *map(str, flags),
        *server,
    ]


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
