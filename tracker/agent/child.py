"""One seat's process."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence

from tracker.agent.loop import Loop
from tracker.agent.output import Output
from tracker.agent.sampling import Sampling
from tracker.agent.watchdog import Watchdog
from worker._client.outbox import Outbox


class Child:
    def __init__(
        self,
        loop: Loop,
        watchdog: Watchdog,
        command: Sequence[str],
        environment: Mapping[str, str],
        seat: int,
        outbox: Outbox,
        sampling: Sampling,
        on_failed: Callable[["Child"], None],
    ) -> None:
        """Raises OSError. The process leads a group of its own, whose id is its pid."""
        reader, writer = os.pipe()
        try:
            watchdog.starting(reader)
            self._process = subprocess.Popen(
                command, env=environment, stdout=writer, stderr=writer, start_new_session=True
            )
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        self.seat = seat
        self.pid = self._process.pid
        watchdog.add(self.pid)
        self.view = sampling.add(seat, self.pid, lambda: on_failed(self))
        self.output = Output(loop, reader, seat, outbox, lambda: self.view.observer.printed(sampling.now()))

    def exited(self, status: int) -> None:
        self._process.returncode = status
        self.output.catch_up()
        self.output.end_line()  # What it started may keep the pipe open.
