"""The six paths, through erabridge and each peer that serves them, side by side."""

import argparse
import contextlib
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import uvloop

import rig
from load import LEGACY, MODERN, timed

CALLERS = 32
FLOOR = "bare forwarder"
FASTMCP = """
import json, sys
from fastmcp.server import create_proxy
target, mode, port = json.loads(sys.argv[1])
if not isinstance(target, str):
    target = {"mcpServers": {"bench": {"command": target[0], "args": target[1:]}}}
front = {"transport": "http", "host": "127.0.0.1", "port": port} if port else {}
create_proxy(target, mode=mode).run(**front, show_banner=False)
"""

# The client's revision and transport, the server's era and transport, the tool, and the peers.
PATHS = {
    "modern HTTP → legacy stdio": (MODERN, "http", "legacy", "stdio", "echo", ["mcp-proxy", "mcp-stdio", "fastmcp"]),
    "the same, 130 kB result": (MODERN, "http", "legacy", "stdio", "table", ["mcp-proxy", "mcp-stdio", "fastmcp"]),
    "legacy HTTP → legacy stdio": (LEGACY, "http", "legacy", "stdio", "echo", ["mcp-proxy", "mcp-stdio", "fastmcp"]),
    "modern HTTP → legacy HTTP": (MODERN, "http", "legacy", "http", "echo", ["fastmcp", FLOOR]),
    "modern stdio → legacy HTTP": (MODERN, "stdio", "legacy", "http", "echo", ["fastmcp", FLOOR]),
    "legacy stdio → modern HTTP": (LEGACY, "stdio", "modern", "http", "echo", ["mcp-remote", "mcp-stdio", "fastmcp"]),
}


def command_of(name, front, era, target):
    import outside

    if name == "erabridge":
        return rig.erabridge(front, target)
    if name == FLOOR:
        return lambda port: [
            sys.executable,
            str(rig.HERE / "forwarder.py"),
            target,
            *([str(port)] if front == "http" else []),
        ]
    if name == "fastmcp":
        python, mode = outside.python_with("fastmcp==4.2.12"), "legacy" if era == "legacy" else "auto"
        return lambda port: [python, "-c", FASTMCP, json.dumps([target, mode, port if front == "http" else None])]
    if name == "mcp-stdio":
        program = str(Path(outside.python_with("mcp-stdio==0.45.2")).with_name(name))
        if front == "http":
            return lambda port: [program, "serve", "--port", str(port), "--", *target]
        return lambda port: [program, "--protocol-era", "auto", target]
    program = str(outside.node_modules("mcp-proxy@6.11.8", "mcp-remote@0.18.3") / ".bin" / name)
    if name == "mcp-proxy":
        return lambda port: [program, "--host", "127.0.0.1", "--port", str(port), "--", *target]
    return lambda port: [program, target, "--protocol", "auto", "--allow-http"]


async def measure(command, front, revision, tool, seconds):
    starts = []
    for _ in range(2):
        async with rig.bridge(command, front, revision) as bridge:
            starts.append(bridge.start_seconds)
    async with rig.bridge(command, front, revision) as bridge:
        call = partial(bridge.client.call, tool)
        await timed(call, CALLERS, seconds * 2)  # Lets Node's compiler warm up.
        before = bridge.cpu_seconds()
        loaded = await timed(call, CALLERS, seconds)
        cpu, memory = (bridge.cpu_seconds() - before) / max(len(loaded.latencies), 1), bridge.megabytes()
        alone = await timed(call, 1, seconds / 2)
    start = statistics.median([*starts, bridge.start_seconds])
    figures = [
        f"{loaded.wrong:,}",
        f"{alone.percentile(0.5):.2f}",
        f"{alone.percentile(0.99):.2f}",
        f"{cpu * 1e6:,.0f}",
    ]
    return loaded.rate, [*figures, f"{memory:.0f}", f"{start:.2f}"]


async def main(options):
    for title, (revision, front, era, upstream, tool, peers) in PATHS.items():
        if options.only not in title:
            continue
        async with (
            rig.http_server(era) if upstream == "http" else contextlib.nullcontext(rig.server_command(era)) as target
        ):
            results = {}
            for name in ["erabridge", *([] if options.alone else peers)]:
                try:
                    results[name] = await measure(
                        command_of(name, front, era, target), front, revision, tool, options.seconds
                    )
                except (ConnectionError, TimeoutError) as error:
                    print(f"{name} does not serve this path: {error!r}")
        ours = results["erabridge"][0]
        rows = [
            [name, f"{rate:,.0f}", f"{ours / rate:.1f}" if rate else "", *rest]
            for name, (rate, rest) in results.items()
        ]
        rig.table(
            [title, "calls/s", "erabridge's lead", "wrong", "p50 ms", "p99 ms", "CPU µs/call", "MB", "start s"], rows
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--only", default="", help="only the paths whose title has these words")
    parser.add_argument("--alone", action="store_true", help="without the peers")
    uvloop.run(main(parser.parse_args()))
