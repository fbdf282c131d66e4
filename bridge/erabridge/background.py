"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, Generic, TypeVar

from erabridge import log
from erabridge_adapters.messages import RpcError

T = TypeVar("T")

_alive: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.get_running_loop().create_task(work)
    _alive.add(task)  # The loop holds tasks only weakly.
    task.add_done_callback(_reap)
    return task


def later(seconds: float, action: Callable[..., object], *arguments: object) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(seconds, action, *arguments)


def now() -> float:
    return asyncio.get_running_loop().time()


def pauses() -> Iterator[float]:
    """Seconds between attempts to get back to a server on nobody's request."""
    pause = 0.1
    while True:
        yield pause
        pause = min(pause * 2, 30)


async def within(seconds: float, work: Awaitable[object]) -> bool:
    """Whether the work was done in time. If not, it is cancelled."""
    try:
        async with asyncio.timeout(seconds):
            await work
    except TimeoutError:
        return False
    return True


class Shared(Generic[T]):
    """Work that is done once for all who ask at the same time, and that none of them can cancel."""

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None

    async def get(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._task is None or self._task.done():
            self._task = spawn(start())
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()


def _reap(task: asyncio.Task[Any]) -> None:
    _alive.discard(task)
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, RpcError):
        log.defect(error)
