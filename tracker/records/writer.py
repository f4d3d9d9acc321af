"""Writes a record as things happen. It has a thread of its own, so a full or hung disk holds up nothing."""

import contextlib
import fcntl
import json
import os
import queue
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tracker.records import events, folder, log_places
from tracker.records.events import ENDED, Event
from tracker_proto import limits
from worker._common import machine
from worker._common.console import say
from worker._common.files import draft_of
from worker._common.output import write_bytes
from worker._common.threads import Background, Latch

_OUR_OWN = ("event", "phase", "id", "addresses", "kind", "warnings", "outcome", "source", "requeue_key")
"""Programs read these keys, so `redact` leaves them alone, and the places of the logs too."""
_DETAILS = {"text": "(left out, since the record is full)", "hosts": [], "traceback": "", "last_lines": []}


class Writer:
    def __init__(
        self, job_id: str, live: dict[str, Any] | None, copy_to: Path | None, hide: Callable[[str], str]
    ) -> None:
        """Without `live`, nothing goes into the user's own folder."""
        self.events: list[Event] = []
        """As they were written, after those of this job's earlier trackers."""
        self.progress: dict[str, Any] | None = None
        """The latest, for `tracker ls`. The record has it only now and then."""
        self.progress_lapses = 0.0
        """From then on the job stands, and has no time left to foretell."""
        self._shown: dict[str, Any] | None = None
        self.closed = Latch()
        self._own = folder.record_of(job_id) if live else None
        self._paths = [path for path in (self._own, copy_to and copy_to / f"record-{job_id}.jsonl") if path]
        self._live = live or {}
        self._live_fd = -1
        self._hide = hide
        self._files: dict[Path, int] = {}
        self._bytes = 0
        self._failed: set[Path] = set()
        self._queue: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        Background("record", self._write_all, self._crashed).try_start()

    def add(self, event: Event) -> None:
        self._queue.put(event)

    def close(self) -> None:
        self._queue.put(None)

    def _write_all(self) -> None:
        for path in self._paths:
            with self._trying(path):
                self._open(path)
        while event := self._next():
            self._write(event)
            if self._own and (event["event"] == "started" or event["phase"] in ENDED):
                with self._trying(self._own):
                    self._publish(self._own.with_suffix(".live"), has_ended=event["phase"] in ENDED)
            if self._own and event["event"] == "started":
                with contextlib.suppress(OSError):
                    folder.prune(self._own.parent, limits.RECORDS)
        with contextlib.suppress(OSError):
            if self._own and os.path.samestat(os.fstat(self._live_fd), self._own.with_suffix(".live").stat()):
                self._own.with_suffix(".live").unlink()
                self._own.with_suffix(".now").unlink()
        for fd in {*self._files.values(), self._live_fd} - {-1}:
            os.close(fd)
        self.closed.set()

    def _next(self) -> Event | None:
        while True:
            self._show_progress()
            with contextlib.suppress(queue.Empty):
                return self._queue.get(timeout=folder.TOUCH_SECONDS)
            for fd in self._files.values():
                with contextlib.suppress(OSError):
                    os.utime(fd)

    def _show_progress(self) -> None:
        if (progress := self.progress) and time.monotonic() > self.progress_lapses:
            progress = {**progress, "eta_seconds": None}
        if self._own and progress != self._shown:
            self._shown = progress
            with contextlib.suppress(OSError):
                os.close(_create(self._own.with_suffix(".now"), json.dumps(progress).encode()))

    def _open(self, path: Path) -> None:
        if path == self._own:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            try:
                self.events = self.events or events.read(path)[0]
            except events.Damaged:  # It may be a later release's, so it is set aside and not written over.
                os.rename(path, path.with_suffix(".unreadable"))
                return
            self._bytes = path.stat().st_size
            self._files[path] = os.open(path, os.O_WRONLY | os.O_APPEND)
            write_bytes(self._files[path], b"\n")  # The last tracker may have died within a line.

    def _write(self, event: Event) -> None:
        if self._bytes > limits.RECORD_BYTES:
            event |= {key: value for key, value in _DETAILS.items() if key in event}
        if self._bytes > 1.5 * limits.RECORD_BYTES and event["phase"] not in ENDED:
            return
        event = hidden(event, self._hide)
        self.events.append(event)
        line = f"{json.dumps(event)}\n".encode()
        self._bytes += len(line)
        for path in self._paths:
            with self._trying(path):
                if path in self._files:
                    may_be_torn = path in self._failed
                    write_bytes(self._files[path], b"\n" + line if may_be_torn else line)
                elif event["event"] == "started":  # Nobody may see the file before its first line.
                    self._files[path] = _create(path, line, 0o600 if path == self._own else 0o666)

    def _publish(self, path: Path, has_ended: bool) -> None:
        live = {**self._live, "boot": machine.boot_id(), "machine": machine.machine_id()}
        if has_ended:
            live["token"] = ""
        earlier = self._live_fd
        self._live_fd = _create(path, lambda is_locked: json.dumps({**live, "is_locked": is_locked}).encode())
        if earlier >= 0:
            os.close(earlier)

    @contextlib.contextmanager
    def _trying(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if path not in self._failed:
                self._failed.add(path)
                say(f"cannot write the job's record in {path.parent} ({error.strerror}); the job goes on")

    def _crashed(self, error: BaseException) -> None:
        say(f"cannot write the job's record ({error!r}); the job goes on")
        self.closed.set()


def hidden(event: Event, hide: Callable[[str], str]) -> Event:
    def within(value: Any) -> Any:
        return list(map(within, value)) if isinstance(value, list) else hide(value) if isinstance(value, str) else value

    spared = (*_OUR_OWN, *log_places.KEYS)
    return {key: value if key in spared else within(value) for key, value in event.items()}


def _create(path: Path, content: bytes | Callable[[bool], bytes], mode: int = 0o600) -> int:
    """Whole or not at all, and open for appending. Content that is a function is locked first."""
    with draft_of(path) as draft:
        fd = os.open(draft, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, mode)
        try:
            write_bytes(fd, content(_lock(fd)) if callable(content) else content)
            os.replace(draft, path)
        except OSError:
            os.close(fd)
            raise
    return fd


def _lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:  # Some shared filesystems have no locks.
        return False
    return True
