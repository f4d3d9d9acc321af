"""The tracker's own lines. A thread writes them, so a blocked stderr stalls nothing else."""

import queue
import threading
import time

from tracker.core.events import Blamed, Ended, Formed, Forming, Notice, Refused, RoundOver, Stalled
from tracker_proto.reports import describe_failure, describe_progress, describe_round, error_of
from tracker_proto.text import count, inert
from worker._report import write

_MOST_UNWRITTEN = 10_000
_REFUSALS_SHOWN, _REFUSAL_WINDOW = 20, 10.0


class Narrator:
    def __init__(self, slow_seconds: float) -> None:
        self._slow_seconds = slow_seconds
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._window_end = 0.0
        self._refusals = 0
        self._writer = threading.Thread(target=self._write_all, name="tracker-narrator", daemon=True)
        self._writer.start()

    def say(self, text: str) -> None:
        self.quote(f"tracker: {inert(text)}")

    def quote(self, text: str) -> None:
        if self._lines.qsize() < _MOST_UNWRITTEN:
            self._lines.put(f"{text}\n")

    def notice(self, notice: Notice) -> None:
        match notice:
            case Forming(progress):
                self.say(f"waiting for the group ({progress.waited:.0f} s): {describe_progress(progress)}")
            case Formed(size, generation, seconds):
                again = f" as generation {generation}" if generation else ""
                self.say(f"a group of {size:,} formed{again} after {seconds:.2f} s")
            case Refused():
                self._refused(notice)
            case Stalled(open_round):
                self.say(describe_round(open_round))
            case RoundOver(what, seconds, rank, host) if seconds > self._slow_seconds:
                self.say(f"slow: {what} took {seconds * 1000:,.0f} ms; rank {rank} on {host} came last")
            case Blamed(failure):
                self.quote(describe_failure(failure))
                if failure.restarting:
                    self.say("restarting: the group forms again")
            case Ended(ending):
                self._sum_up_refusals()
                verdict = "the job has failed" if ending.HasField("failure") else error_of(ending)
                self.say(str(verdict or "the job has finished"))

    def close(self) -> None:
        self._sum_up_refusals()
        self._lines.put(None)
        self._writer.join(0.5)

    def _refused(self, refusal: Refused) -> None:
        if time.monotonic() >= self._window_end:
            self._sum_up_refusals()
            self._window_end = time.monotonic() + _REFUSAL_WINDOW
        self._refusals += 1
        if self._refusals <= _REFUSALS_SHOWN:
            self.say(f"refused {refusal.who} ({refusal.reason}): {refusal.detail}")

    def _sum_up_refusals(self) -> None:
        if self._refusals > _REFUSALS_SHOWN:
            self.say(f"refused {count(self._refusals - _REFUSALS_SHOWN, 'more caller')}")
        self._refusals = 0

    def _write_all(self) -> None:
        for line in iter(self._lines.get, None):
            write(line)
