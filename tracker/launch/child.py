"""One seat's process: its output goes to the log, and its end to the tracker."""

import os
import select
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from tracker.launch.environment import child_environment
from tracker.launch.lines import LineSplitter
from tracker_proto import limits
from tracker_proto.reports import describe_status
from tracker_proto.text import LEVELS
from tracker_proto.v1 import tracker_pb2 as pb
from worker._link import Link
from worker._outbox import Outbox

_INFO = LEVELS.index("info")
_POLL_MS = 200


class Child:
    def __init__(self, command: Sequence[str], seat: int, link: Link, outbox: Outbox, wake: Callable[[], None]) -> None:
        """Raises OSError. The process leads a group of its own, whose id is its pid."""
        self.seat = seat
        self.status: int | None = None
        self.silent = False
        """Nothing holds its output open any more, and all of it is queued."""
        self._link = link
        self._outbox = outbox
        self._wake = wake
        self._exited = threading.Event()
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

    def exited(self, status: int, of_itself: bool) -> None:
        self.status = self._process.returncode = status
        if status and of_itself:  # At once, since the time of arrival decides the blame.
            self._link.tell(pb.Up(exit=pb.Exit(seat=self.seat, cause=describe_status(status), status=status)))
        self._exited.set()

    def _relay(self) -> None:
        assert self._process.stdout is not None
        splitter, readable = LineSplitter(), select.poll()
        reported = False
        with self._process.stdout as pipe:
            readable.register(pipe, select.POLLIN)
            data = None
            while data != b"":
                # What it started may keep the pipe open. One read after its exit gets all that it wrote itself.
                last_read = self._exited.is_set() and not reported
                data = os.read(pipe.fileno(), limits.MIB) if readable.poll(0 if last_read else _POLL_MS) else None
                self._log(splitter.feed(data or b"", time.monotonic()))
                if last_read or data == b"":
                    self._log(splitter.finish())
                if last_read:
                    reported = self._report_if_clean()
        self.silent = True
        self._wake()
        if not reported:
            self._exited.wait()
            self._report_if_clean()

    def _log(self, lines: list[str]) -> None:
        for line in lines:
            self._outbox.put(line, _INFO, "", self.seat)

    def _report_if_clean(self) -> bool:
        if self.status == 0:
            self._outbox.flush()  # The last clean exit ends the job, after which lines have only a bounded time.
            self._link.tell(pb.Up(exit=pb.Exit(seat=self.seat)))
        return True
