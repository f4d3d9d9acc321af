"""What asyncio lacks: tasks that cannot die unnoticed, and ways of waiting."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from worker._common.threads import Background

_T = TypeVar("_T")
_TURN_SECONDS = 0.005


class Tasks:
    """As in `async with Tasks(…) as tasks`, none outlives the block. One that crashes does not end the others."""

    def __init__(self, on_crash: Callable[[BaseException], object]) -> None:
        self.running: set[asyncio.Task[object]] = set()
        self._on_crash = on_crash
        self._is_closed = False

    async def __aenter__(self) -> "Tasks":
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_closed = True
        self.cancel()
        if self.running:
            await asyncio.wait(self.running)

    def spawn(self, work: Coroutine[Any, Any, _T]) -> "asyncio.Task[_T]":
        self.running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        if self._is_closed:
            task.cancel()
        return task

    def cancel(self) -> None:
        for task in self.running:
            task.cancel()

    def _ended(self, task: "asyncio.Task[object]") -> None:
        self.running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_crash(error)


def in_thread(work: Callable[..., _T], *arguments: Any) -> "asyncio.Future[_T]":
    """Like `asyncio.to_thread`, but it works at interpreter exit, and a hung disk cannot keep the process alive."""
    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()
    thread = Background("io", lambda: result.set_result(work(*arguments)), result.set_exception)
    if not thread.try_start():
        thread.run()
    return asyncio.wrap_future(result)


async def paced(items: Iterable[_T]) -> AsyncIterator[_T]:
    """For work that grows with the job. The loop gets a turn every few milliseconds."""
    due = time.monotonic() + _TURN_SECONDS
    for item in items:
        yield item
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _TURN_SECONDS


async def first_of(main: Awaitable[Any], *others: Awaitable[Any]) -> bool:
    """Waits for any of them, and raises what it raised. True if `main` is done. Futures that were passed in live on."""
    futures = [asyncio.ensure_future(one) for one in (main, *others)]
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for given, future in zip((main, *others), futures, strict=True):
            if given is not future:
                future.cancel()
    for future in done:
        future.result()
    return futures[0] in done
