"""`erabridge run`."""

import sys

from erabridge.access.gate import Gate
from erabridge.cli.process import run_loop, stop_signal
from erabridge.front.desk import Desk
from erabridge.front.stdio import StdioFront
from erabridge.host import Host
from erabridge.options import Options

_LAST_CHECK_WAIT = 2.0


def run(options: Options) -> None:
    if not run_loop(_run(options)):
        sys.exit(2)  # The log has named the cause.


async def _run(options: Options) -> bool:
    """Whether the bridge could run: a server that was tried was reached at least once."""
    host, stop = Host(one_client=True), stop_signal()
    gate = Gate(options, host)
    desk, server = Desk(gate, host), gate.route.server
    try:
        await gate.open()
        await StdioFront(desk).run(stop)
        if options.url and not (server.was_reached or server.failure or stop.is_set()):
            await gate.route.answers(_LAST_CHECK_WAIT)
    finally:
        await desk.close()
        await host.keeper.close()
    return server.was_reached or server.failure is None
