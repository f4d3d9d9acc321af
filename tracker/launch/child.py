"""One seat's process, and the relay of its output."""

import os
import select
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from tracker.launch.environment import child_environment
from tracker.launch.lines import LineSplitter
from tracker_proto import limits
from tracker_proto.text import LEVEL_NUMBERS
from worker._link import Link
from worker._outbox import Outbox

_INFO = LEVEL_NUMBERS["info"]
_POLL_MS = 200


class Child:
    def __init__(self, command: Sequence[str], seat: int, link: Link, outbox: Outbox, wake: Callable[[], None]) -> None:
        """Raises OSError. The process leads a group of its own, whose id is its pid."""
        self.seat = seat
        self.silent = False
        """Nothing holds its output open any more, and all of it is queued."""
        self._outbox = outbox
        self._wake = wake
        self._process = subprocess.Popen(
            command,
            env=child_environment(link, seat),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self._process.pid
        threading.Thread(target=self._relay, name="tracker-output", daemon=True).start()

    def exited(self, status: int) -> None:
        self._process.returncode = status

    def _relay(self) -> None:
        assert self._process.stdout is not None
        splitter, readable = LineSplitter(), select.poll()
        with self._process.stdout as pipe:
            readable.register(pipe, select.POLLIN)
            data = None
            while data != b"":
                exited = self._process.returncode is not None
                data = os.read(pipe.fileno(), limits.MIB) if readable.poll(_POLL_MS) else None
                lines = splitter.feed(data or b"", time.monotonic())
                if data == b"" or (exited and not data):  # What it started may keep the pipe open.
                    lines += splitter.finish()
                for line in lines:
                    self._outbox.put(line, _INFO, "", self.seat)
        self.silent = True
        self._wake()
