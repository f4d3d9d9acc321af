"""The agent's one loop. Signals, exits of processes and news from other threads all arrive on it."""

import asyncio
import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tracker.signals import (
    CHECKPOINT_SIGNALS,
    ending_signals,
    ignore_checkpoint_signals,
    on_ending_signals,
    raise_signalled,
)

_T = TypeVar("_T")
_RECHECK_SECONDS = 0.5


class Loop:
    def __init__(self) -> None:
        self.events = asyncio.new_event_loop()
        self.signals: list[int] = []
        """Those that ask the agent to end."""
        self._running: dict[int, Callable[[int], None]] = {}
        self._checkpointers: set[int] = set()
        self._changed = asyncio.Event()

    def run(self, main: Coroutine[Any, Any, _T]) -> _T:
        events, handled = self.events, [*ending_signals(), *CHECKPOINT_SIGNALS, signal.SIGCHLD]
        task = events.create_task(main)
        crashes: list[BaseException] = []

        def crashed(loop: object, context: dict[str, Any]) -> None:
            """A callback has raised. Going on without it could mean waiting for ever."""
            crashes.append(context.get("exception") or RuntimeError(context["message"]))
            task.cancel()

        events.set_exception_handler(crashed)
        for number in handled:
            events.add_signal_handler(number, self._signalled, number)
        try:
            return events.run_until_complete(task)
        except asyncio.CancelledError:
            raise crashes[0] from None
        finally:
            ignore_checkpoint_signals()
            on_ending_signals(raise_signalled)
            signal.set_wakeup_fd(-1)

    def changed(self) -> None:
        self._changed.set()

    def wake(self) -> None:
        """From any thread: what `until` waits for may have come about."""
        self.events.call_soon_threadsafe(self._changed.set)

    async def until(
        self, done: Callable[[], object], seconds: float = math.inf, every: float = _RECHECK_SECONDS
    ) -> bool:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            self._changed.clear()
            recheck = self.events.call_later(min(left, every), self._changed.set)
            await self._changed.wait()
            recheck.cancel()
        return bool(done())

    def watch(self, pid: int, on_exit: Callable[[int], None], *, checkpoints: bool = False) -> None:
        """`on_exit` gets the status, with -n for signal n. With `checkpoints`, SIGUSR1 and SIGUSR2 are passed on."""
        self._running[pid] = on_exit
        if checkpoints:
            self._checkpointers.add(pid)

    def _signalled(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._reap()
        elif number in CHECKPOINT_SIGNALS:
            for pid in self._checkpointers:  # Not to its group: a process's helpers do not expect these.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
        else:
            self.signals.append(number)
        self._changed.set()

    def _reap(self) -> None:
        """Any child at all: as a container's first process, the agent inherits orphans."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._checkpointers.discard(ended[0])
                if on_exit := self._running.pop(ended[0], None):
                    on_exit(os.waitstatus_to_exitcode(ended[1]))
