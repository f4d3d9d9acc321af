"""One seat's process."""

import contextlib
import os
import signal
from collections.abc import Callable

from tracker.agent.children.output import Output
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Process
from tracker.agent.watch.watcher import Watcher
from worker._client.outbox import Outbox
from worker._common import procfs


class Child:
    def __init__(
        self,
        loop: Loop,
        process: Process,
        seat: int,
        outbox: Outbox,
        sampling: Watcher,
        is_quiet: Callable[[int], bool],
        on_failed: Callable[["Child"], None],
    ) -> None:
        self.process = process
        self.seat = seat
        self.view = sampling.add(seat, process.pid, lambda: on_failed(self))
        self.output = Output(
            loop, process, seat, outbox, is_quiet, lambda: self.view.observer.printed(sampling.now()), self._is_prompt
        )
        self._script = process.pid  # Behind a shell or another wrapper, the rank is a process further down.
        self._are_helpers_spared = False

    @property
    def has_ended(self) -> bool:
        """The rank itself, whatever helpers it has left behind."""
        return self.process.status is not None and not self.process.holds(self._script)

    def exited(self, status: int) -> None:
        self.process.exited(status)
        self.output.catch_up(ends_line=True)  # What it started may keep the pipe open.

    def ask_to_end(self, number: int) -> None:
        """A rank cannot save once its data loaders are dead, so SIGTERM spares them. Ctrl-C reaches all, as usual."""
        self._script = self.view.observer.pid
        self._are_helpers_spared = number == signal.SIGTERM
        if self._are_helpers_spared:
            for pid in filter(self.process.holds, {self.process.pid, self._script}):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
        else:
            self.process.signal_group(number)
        self.process.signal_group(signal.SIGCONT)  # A stopped process acts on nothing but SIGKILL.

    def end_helpers(self) -> None:
        if self._are_helpers_spared:
            self._are_helpers_spared = False
            self.process.signal_group(signal.SIGTERM)

    def _is_prompt(self, unfinished: str) -> bool:
        """Any other line is held back until it is whole."""
        waits = procfs.reads_stdin(self.view.observer.pid)
        return unfinished.rstrip().endswith(("?", ":", ">", ")")) if waits is None else waits
