"""Two ways of waiting that asyncio lacks."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


def in_thread(work: Callable[..., _T], *arguments: Any) -> "asyncio.Future[_T]":
    """Like `asyncio.to_thread`, but it works at interpreter exit, and a hung disk cannot keep the process alive."""
    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run, name="tracker-io", daemon=True).start()
    except RuntimeError:  # From Python 3.12 on, no thread starts at interpreter exit.
        run()
    return asyncio.wrap_future(result)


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
