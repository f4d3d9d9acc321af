"""One seat's process, with all that it starts.

Behind a shell or another wrapper, the rank's script is a process further down, which its probe makes known. Every other
process of the family is a helper, such as a data loader.
"""

import math
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence

from tracker.agent.children.output import ChildOutput
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Process, send
from tracker.agent.watch.watcher import SeatWatcher
from worker._client.outbox import Outbox
from worker._common import procfs, tcp

_FLUSH_SECONDS = 0.05  # For a helper such as `tee`, to pass on the rank's last output.
_IDLE_EXIT_SECONDS = 1.0
_LIFE_SECONDS = 1.0

Sessions = Mapping[int, Sequence[int]] | None


class Child:
    def __init__(
        self,
        loop: Loop,
        process: Process,
        seat: int,
        watcher: SeatWatcher,
        outbox: Outbox,
        is_quiet: Callable[[int], bool],
    ) -> None:
        self.process = process
        self.view = watcher.add(seat, process.pid, self._note_stuck_exit, self._follow_rank, self._take_lines)
        self.output = ChildOutput(loop, process, seat, outbox, is_quiet, self.view.printed, self._is_prompt)
        self.is_stuck_in_exit = False
        """An uncaught exception has ended its script long ago. Teardown can hang, as in a destructor of NCCL's."""
        self.is_ending = False
        """It has been told to end, so any later failure is our own doing."""
        self.rank_runs = True
        self.lifeless_for = 0.0
        self._clock = loop.clock
        self._script = process.pid
        self._helpers_due = math.inf
        self._spares_helpers = False
        self._held_signal = 0
        self._exit_usage: procfs.Usage | None = None
        self._exit_moved_at = math.inf
        self._life_due = 0.0
        self._signalled_at = math.inf

    def script_pid(self) -> int:
        return self.view.observer.pid

    def terminate(self, number: int, sessions: Sessions) -> None:
        """A rank cannot save once its data loaders are dead, so SIGTERM spares them. Ctrl-C reaches all, as usual."""
        self._find_script()
        self.output.ignore_holds()
        family, self._spares_helpers = self.process.family(sessions), number == signal.SIGTERM
        if self._spares_helpers and self.view.is_exiting and self.process.status is None:
            # Python flushes the script's files last of all, so a signal now would lose what they still buffer.
            self._held_signal, self._exit_moved_at = number, self._clock.now()
        else:
            self._signal(number, self._rank(family) if self._spares_helpers else family)
        self._signal(signal.SIGCONT, family)  # A stopped process acts on nothing but SIGKILL.

    def kill(self, sessions: Sessions) -> None:
        self._find_script()
        self.signal_all(signal.SIGKILL, sessions)

    def signal_all(self, number: int, sessions: Sessions) -> None:
        self._signal(number, self.process.family(sessions))

    def follow(self, sessions: Sessions) -> bool:
        """Sends the signals that have been put off until now. Returns whether any of its processes is left."""
        family, now = self.process.family(sessions), self._clock.now()
        rank = self._rank(family)
        self.rank_runs = bool(rank)
        if self._held_signal and not self._is_exit_moving(now):
            self._signal(self._held_signal, rank)
            self._held_signal = 0
        if self._spares_helpers and not rank:
            self._helpers_due = min(self._helpers_due, now + _FLUSH_SECONDS)
            if now >= self._helpers_due:
                self._spares_helpers = False
                self._signal(signal.SIGTERM, family)
        if self.is_ending and now >= self._life_due:
            self._look_for_life(family, now)
        return bool(family or rank)

    def _look_for_life(self, family: Sequence[int], now: float) -> None:
        observer = self.view.observer
        if self.process.status is not None:  # Nothing else watches its helpers.
            observer.lose_probe(now)
            observer.use(procfs.usage_of(family), now)
        self.view.read_traffic(tcp.bytes_by_socket(), family)  # The watcher's readings may be too far apart for this.
        self.lifeless_for, self._life_due = observer.lifeless_for(now, self._signalled_at), now + _LIFE_SECONDS

    def _note_stuck_exit(self) -> None:
        self.is_stuck_in_exit = True

    def _take_lines(self) -> list[tuple[str, float]]:
        return self.output.take_lines()

    def _follow_rank(self, pid: int, runs: bool) -> None:
        """torchrun gives each of its workers a session. The id of one that has ended may go to a stranger."""
        if runs:
            self.process.adopt(pid)
            self.output.learn_secrets(pid)
        elif self.process.status is None and not self.is_ending:
            self.process.disown(pid)

    def _find_script(self) -> None:
        self.is_ending, self._signalled_at = True, min(self._signalled_at, self._clock.now())
        if self.process.status is None:
            self._script = self.script_pid()
            self.process.adopt(self._script)  # Its wrapper may have given it a session of its own.

    def _rank(self, family: Sequence[int]) -> set[int]:
        """The script and its outermost wrapper, as far as they still run."""
        return {self._script}.intersection(family) | ({self.process.pid} if self.process.status is None else set())

    def _is_exit_moving(self, now: float) -> bool:
        """An exit that waits, as for a thread that never ends, is not worth the whole grace."""
        usage = procfs.usage_of([self._script]).get(self._script)
        if usage is None or usage.state == "Z":
            return False
        if usage != self._exit_usage or usage.state in "RD":
            self._exit_usage, self._exit_moved_at = usage, now
        return now - self._exit_moved_at < _IDLE_EXIT_SECONDS

    def _signal(self, number: int, pids: Iterable[int]) -> None:
        for pid in pids:
            send(pid, number)

    def _is_prompt(self, unfinished: str) -> bool:
        """Any other line is held back until it is whole."""
        waits = procfs.reads_stdin(self.script_pid())
        return unfinished.rstrip().endswith(("?", ":", ">", ")")) if waits is None else waits
