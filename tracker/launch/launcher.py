"""Joins each generation of the job, and runs this machine's share of it."""

import os
import shlex
import shutil
import signal
from collections.abc import Callable, Sequence

from tracker.launch.crew import Crew
from tracker.launch.plan import Plan
from tracker.signals import Signalled, on_ending_signals, raise_signalled
from tracker_proto.errors import PeerFailed, TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker import _joining
from worker._dial import Target
from worker._link import Link
from worker._outbox import Outbox
from worker._report import say, write
from worker._settings import DECLARED, check_all

_QUIET_WAIT_SECONDS = 10.0


def launch(command: Sequence[str], seats: int, grace: float, plan: Plan) -> int:
    """Returns the exit status. Raises Signalled."""
    _check_program(command[0])
    check_all()
    if "heartbeat_timeout" in plan.flags:
        DECLARED["heartbeat_timeout"].var.set(plan.flags["heartbeat_timeout"])
    if plan.joins:
        return _Launcher(command, seats, grace, plan, plan.joins, stop_hosted=None).run()
    from tracker.launch.hosting import HostedTracker  # A launcher that only joins need not load the server.

    hosted = HostedTracker(plan.flags)
    try:
        status = _Launcher(command, seats, grace, plan, hosted.start(), hosted.begin_stop).run()
        hosted.wait_until_closed()
        return status
    except Signalled as signalled:
        hosted._stop(f"by {signal.Signals(signalled.number).name}", hurry=True)
        raise
    finally:
        hosted.stop()


def _check_program(program: str) -> None:
    if shutil.which(program):
        return
    if len(program.split()) > 1 and shutil.which(program.split()[0]):
        raise ValueError(f"There is no program {program!r}; give the command without quotes around it")
    if os.path.isfile(program):
        raise ValueError(
            f"{program} is not executable, or not on PATH; put its interpreter first: python {shlex.quote(program)}"
        )
    raise ValueError(f"There is no program {program!r}; check its spelling and PATH")


class _Launcher:
    def __init__(
        self,
        command: Sequence[str],
        seats: int,
        grace: float,
        plan: Plan,
        target: Target,
        stop_hosted: Callable[[str], None] | None,
    ) -> None:
        self._command = command
        self._seats = seats
        self._grace = grace
        self._plan = plan
        self._target = target
        self._stop_hosted = stop_hosted

    def run(self) -> int:
        while True:
            link = self._link()
            try:
                seat = _joining.take_seat(link)
            except TrackerError:
                if link.outcome and link.outcome.refusal.unneeded:
                    say("the job has finished, and did not need this spare")
                    return 0
                if not (self._stop_hosted and link.outcome):
                    raise
                if not link.outcome.HasField("refusal"):  # Otherwise the job goes on without this launcher's seats.
                    self._stop_hosted("because its launcher has given up")
                return 1  # The hosted tracker has said why.
            crew = self._supervise(link, Outbox(link, seat.rank))
            if crew.signals:
                raise Signalled(crew.signals[0])
            if not (isinstance(link.error, PeerFailed) and link.error.restarting):
                return _exit_status(link.outcome, range(seat.rank, seat.rank + self._seats), crew.statuses)

    def _link(self) -> Link:
        flags = self._plan.flags
        join = pb.Join(role=pb.Join.LAUNCHER, seats=self._seats, task_id=self._plan.task_id, grace=self._grace)
        join.world_size = flags.get("world_size", 0)
        # A hosted tracker's --advertise may carry a port, and is what peers dial for this machine in any case.
        advertise = "" if self._stop_hosted and "advertise" in flags else flags.get("advertise")
        link = _joining.prepare(join, self._target, advertise=advertise, timeout=flags.get("timeout"))
        if self._stop_hosted:
            link.say = lambda text: None
        return link

    def _supervise(self, link: Link, outbox: Outbox) -> Crew:
        crew = Crew(link, outbox)
        link.on_news = crew.wake
        signal.signal(signal.SIGCHLD, crew.wake)
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # Schedulers ask for a checkpoint with these.
            signal.signal(number, crew.pass_on)
        on_ending_signals(crew.note_signal)
        try:
            if not link.outcome:
                crew.start(self._command)
            self._await_outcome(link, crew)
            if crew.signals:
                self._report_signal(link, crew)
            elif link.outcome and link.error and not self._stop_hosted:
                write(f"{link.error}\n" if isinstance(link.error, PeerFailed) else f"tracker: {link.error}\n")
            crew.end(self._grace)
        finally:
            on_ending_signals(raise_signalled)
        _joining.depart(link, outbox, hurried=bool(crew.signals))
        return crew

    def _await_outcome(self, link: Link, crew: Crew) -> None:
        def decided() -> bool:
            return bool(crew.signals or link.outcome)

        crew.wait(lambda: decided() or link.lost or not crew.running_seats)
        if link.lost and crew.running_seats:
            say(f"{link.error}. This machine's processes go on.")
            crew.wait(lambda: decided() or not crew.running_seats)
        if not crew.wait(lambda: decided() or link.lost, _QUIET_WAIT_SECONDS):
            say("this machine's processes have ended; waiting for the rest of the job")
            crew.wait(lambda: decided() or link.lost)

    def _report_signal(self, link: Link, crew: Crew) -> None:
        number = signal.Signals(crew.signals[0])
        for seat in crew.running_seats:  # Before any child can report the signal as its own fault.
            link.tell(pb.Up(exit=pb.Exit(seat=seat, cause=f"its launcher got {number.name}", status=-number)))
        crew.signal(number)
        if self._stop_hosted:  # After the signal, or a child would be interrupted twice.
            self._stop_hosted(f"by {number.name}")


def _exit_status(outcome: pb.Down | None, ranks: range, statuses: dict[int, int]) -> int:
    if outcome is None:  # The tracker is lost, so only the children can tell.
        status = next(filter(None, statuses.values()), 0)
    elif outcome.HasField("failure") and outcome.failure.rank in ranks:
        status = statuses.get(outcome.failure.rank - ranks.start) or outcome.failure.status or 1
    else:
        status = 0 if outcome.HasField("finished") else 1
    return 128 - status if status < 0 else status
