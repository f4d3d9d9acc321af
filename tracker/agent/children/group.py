"""One generation's processes on this machine, from their start until none is left. Others decide when they end."""

import errno
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from tracker.agent.children import leftovers, postmortem
from tracker.agent.children.child import Child
from tracker.agent.children.environment import Environment
from tracker.agent.children.examiner import Examiner
from tracker.agent.proxy.server import Proxy
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Process, Program, send
from tracker.agent.watch.watcher import SeatWatcher
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.outbox import Outbox
from worker._common import procfs

_UNCAUGHT, _CANNOT_START = 1, 126
_GUARD_SECONDS = 2.0


class ChildGroup:
    def __init__(
        self,
        loop: Loop,
        outbox: Outbox,
        watcher: SeatWatcher,
        proxy: Proxy | None,
        environment: Environment,
        examiner: Examiner,
        start_process: Callable[[int, Program], Process],
    ) -> None:
        self.running: dict[int, Child] = {}
        """By seat, the children whose own process has not exited."""
        self._loop = loop
        self._outbox = outbox
        self._watcher = watcher
        self._proxy = proxy
        self._environment = environment
        self._examiner = examiner
        self._start_process = start_process
        self._all: list[Child] = []
        self._present: dict[int, Child] = {}  # By seat, those of which some process may be left.
        self._is_killing = False
        self._guard_due = loop.clock.now() + _GUARD_SECONDS

    def start(self, seat: int) -> pb.Exit | None:
        """Returns the seat's failure, if the command cannot be started."""
        self._environment.forget_error(seat)
        program = self._environment.program(seat)
        self._outbox.privacy.add_program(seat, program.command, program.environment)
        try:
            process = self._start_process(seat, program)
        except OSError as error:
            cause = f"cannot start {program.command[0]}: {error.strerror}"
            cause += "; raise `ulimit -n`" if error.errno == errno.EMFILE else ""
            return exits.failure(cause, status=_CANNOT_START, kind=pb.KIND_EXIT)
        child = Child(self._loop, process, seat, self._watcher, self._outbox, partial(self._environment.is_quiet, seat))
        self.running[seat] = self._present[seat] = child
        self._all.append(child)
        self._examiner.add(seat, child)
        return None

    def take_exits(self) -> Iterator[tuple[int, pb.Exit, float]]:
        """Each seat that has exited or hangs on its way out, with its report and the seconds since its first sign."""
        for seat, child in list(self.running.items()):
            if (status := child.process.status) is not None:
                del self.running[seat]
                child.output.catch_up(ends_line=True)  # What it has started may keep the pipe open.
                self._watcher.remove(seat)
                yield seat, *self._report(child, status)
                self._examiner.remove(seat)
            elif child.is_stuck_in_exit:
                child.is_stuck_in_exit = False
                child.output.catch_up()
                yield seat, *self._report(child, _UNCAUGHT)

    def signal_ranks(self, number: int) -> None:
        """Their helpers do not expect a request for a checkpoint."""
        for child in self.running.values():
            send(child.process.pid, number)

    def terminate(self, number: int) -> None:
        sessions = procfs.by_session()
        for child in self._present.values():
            child.terminate(number, sessions)

    def kill(self) -> None:
        self._is_killing = True
        self.kill_seats(self._present)

    def kill_seats(self, seats: Iterable[int]) -> None:
        sessions = procfs.by_session()
        for seat in self._present.keys() & seats:
            self._present[seat].kill(sessions)

    def signal_all(self, number: int) -> None:
        for _ in range(2):  # A process may have forked meanwhile.
            sessions = procfs.by_session()
            for child in self._present.values():
                child.signal_all(number, sessions)

    def let_go(self) -> None:
        sessions = procfs.by_session() if self._present else None
        pids = [pid for child in self._present.values() for pid in child.process.family(sessions)]
        while self._present:
            self._present.popitem()[1].process.release()
        pipes = [
            leftovers.Pipe(pipe, self._environment.own_stream(child.view.seat, stream))
            for child in self._all
            for stream, pipe in child.output.hand_over().items()
        ]
        leftovers.let_go(pids, pipes)

    def count(self) -> tuple[set[int], set[int], dict[int, float]]:
        """The seats in which the rank still runs, those in which anything does, and how long each has been lifeless.

        The pipes cannot tell: a process may have redirected its output, or have handed it to a daemon.
        """
        if self._is_killing:  # A process may have forked as it was killed.
            self.kill()
        if (now := self._loop.clock.now()) >= self._guard_due:
            self._guard_due, all_sessions = now + _GUARD_SECONDS, procfs.by_session() or {}
            for child in self._present.values():
                child.process.guard_groups(all_sessions)
        if followed := [seat for seat, child in self._present.items() if child.is_ending or seat not in self.running]:
            sessions = procfs.by_session()
            for seat in followed:
                if not self._present[seat].follow(sessions):
                    self._present.pop(seat).process.release()
        ranks = {seat for seat, child in self._present.items() if child.rank_runs}
        return ranks, set(self._present), {seat: child.lifeless_for for seat, child in self._present.items()}

    def close(self) -> None:
        for child in self._present.values():
            child.process.kill()
        for child in self._all:
            child.output.close()
        self.running.clear()
        self._examiner.close()

    def _report(self, child: Child, status: int) -> tuple[pb.Exit, float]:
        seat, output = child.view.seat, child.output
        if self._proxy:
            self._proxy.catch_up(seat)
        recorded = self._environment.recorded_error(seat) if status > 0 else None
        report, age = postmortem.examine(status, child.view.last_signs(), recorded, output.recent, output.native.abort)
        self._examiner.explain_exit(seat, report, age)
        return report, age
