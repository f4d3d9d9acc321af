"""The launcher's one loop. Signals, exits of processes and news from other threads all arrive on it."""

import asyncio
import contextlib
import math
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tracker.agent.system.clock import READ_SECONDS, Clock
from tracker.signals import CHECKPOINT_SIGNALS, ending_signals, is_echo
from worker._common import console, procfs

_T = TypeVar("_T")


class Loop:
    def __init__(self) -> None:
        self.events = asyncio.new_event_loop()
        self.clock = Clock()
        self.signals: list[int] = []
        """The signals that have asked the launcher to end, without their echoes. A second one asks it to hurry."""
        self.checkpoint_signals: list[int] = []
        """Those that have yet to be passed on to the ranks."""
        self._signalled_at = -math.inf
        self._on_exit: dict[int, Callable[[int], None]] = {}
        self._is_reaping_due = False
        self._changed = asyncio.Event()

    def run(self, main: Coroutine[Any, Any, _T]) -> _T:
        """Can be called only once."""
        events, task = self.events, self.events.create_task(main)
        crashes: list[BaseException] = []

        def crashed(loop: object, context: dict[str, Any]) -> None:
            error = context.get("exception") or RuntimeError(context["message"])
            if "handle" in context:  # A callback has raised. Going on without it could mean waiting for ever.
                crashes.append(error)
                task.cancel()
            else:  # Nobody has looked at this result, so nothing depends on it.
                console.report_crash(error)

        handlers = {one: signal.getsignal(one) for one in (*ending_signals(), *CHECKPOINT_SIGNALS, signal.SIGCHLD)}
        events.set_exception_handler(crashed)
        for number in handlers:
            events.add_signal_handler(number, self._signalled, number)
        events.call_soon(self._tick)
        try:
            return events.run_until_complete(task)
        except asyncio.CancelledError:
            raise crashes[0] from None
        finally:
            for number, handler in handlers.items():
                events.remove_signal_handler(number)  # Or collecting this loop would reset a later loop's handler.
                signal.signal(number, handler)
            signal.set_wakeup_fd(-1)

    def changed(self) -> None:
        """Makes every wait look again at what it waits for."""
        self._changed.set()

    def wake(self) -> None:
        """Like `changed`, from any thread."""
        self.events.call_soon_threadsafe(self._changed.set)

    async def next_change(self, seconds: float = math.inf) -> None:
        """Returns when anything may have changed, which is at least a few times a second."""
        self._changed.clear()
        timer = self.events.call_later(seconds, self._changed.set) if seconds < READ_SECONDS else None
        await self._changed.wait()
        if timer:
            timer.cancel()

    async def until(self, is_done: Callable[[], object], seconds: float = math.inf) -> bool:
        deadline = self.clock.now() + seconds
        while not is_done() and (left := deadline - self.clock.now()) > 0:
            await self.next_change(left)
        return bool(is_done())

    def watch(self, pid: int, on_exit: Callable[[int], None]) -> None:
        """Reaps this child of ours when it exits. `on_exit` gets its status, with -n for signal n."""
        self._on_exit[pid] = on_exit

    def _tick(self) -> None:
        self.clock.now()
        self._changed.set()
        self.events.call_later(READ_SECONDS, self._tick)

    def _signalled(self, number: int) -> None:
        if number in CHECKPOINT_SIGNALS:
            self.checkpoint_signals.append(number)
            self._changed.set()
        elif number != signal.SIGCHLD:
            earlier, self._signalled_at = self._signalled_at, self.clock.now()
            if not (self.signals and is_echo(number, self._signalled_at - earlier, "SLURM_JOB_ID" in os.environ)):
                self.signals.append(number)
            self._changed.set()
        elif not self._is_reaping_due:  # Thousands may exit at once, and one pass serves them all.
            self._is_reaping_due = True
            self.events.call_soon(self._reap)

    def _reap(self) -> None:
        """Waits for each child by its id, so that the status of one that other code has started is left for it."""
        self._is_reaping_due = False
        for pid in list(self._on_exit):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._on_exit.pop(pid)(os.waitstatus_to_exitcode(status))
        if os.getpid() == 1:  # A container's first process inherits the orphans, and nobody else would reap them.
            for pid in procfs.zombie_orphans() - self._on_exit.keys():
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        self._changed.set()
