"""Joins each generation of the job, and runs this machine's share of it."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tracker.agent.children import Children
from tracker.agent.local import LocalSocket
from tracker.agent.loop import Loop
from tracker.agent.plan import Plan
from tracker.agent.watchdog import Watchdog
from tracker.signals import Signalled
from tracker.tasks import in_thread
from tracker_proto.errors import PeerFailed, TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.dial import Dialer, Target
from worker._client.joining import joining, prepare
from worker._client.link import Link
from worker._common import console
from worker._common.console import say

_QUIET_WAIT_SECONDS = 10.0
_START_SECONDS = 0.05


@dataclass(frozen=True)
class Work:
    """What to run on this machine."""

    command: Sequence[str]
    seats: int
    grace: float
    probes: bool


class Agent:
    def __init__(self, work: Work, plan: Plan, target: Target, stop_hosted: Callable[[str], None] | None) -> None:
        """A launcher that hosts the tracker leaves the telling of the job's story to it."""
        self._work = work
        self._plan = plan
        self._target = target
        self._stop_hosted = stop_hosted
        self._loop = Loop()
        self._local = _open_local_socket(self._loop, work.seats) if work.probes else None
        self._watchdog = Watchdog(self._loop, self._local.folder if self._local else "")
        self._children: Children | None = None
        self._leaving: list[Link] = []  # Oldest first. Those of earlier generations may still be sending lines.

    def run(self) -> int:
        """Returns the exit status. Raises Signalled."""
        status = self._loop.run(self._run_to_the_end())
        if self._loop.signals:
            raise Signalled(self._loop.signals[0])
        return status

    async def _run_to_the_end(self) -> int:
        try:
            while (status := await self._run_generation()) is None:
                await self._leave(self._leaving[-1], wait_for_lines=False)
                self._leaving = [link for link in self._leaving if not link.closed.is_set]
            return status
        finally:
            for link in self._leaving:
                await self._leave(link, wait_for_lines=True)
            if self._local:
                self._local.close()

    async def _run_generation(self) -> int | None:
        """The exit status, or None if the job restarts."""
        self._children = None
        link, loop = self._link(), self._loop
        try:
            with joining(link):
                await loop.until(lambda: link.settled.is_set or loop.signals)
                if not link.settled.is_set:
                    raise Signalled(loop.signals[0])
                seat = link.seat()
        except TrackerError as error:
            return self._unseated(link.session.outcome, error)
        self._leaving.append(link)
        self._children = children = Children(loop, self._watchdog, link, self._local)
        await children.start(self._work.command)
        await self._await_outcome(link, children)
        session = link.session
        if loop.signals:
            children.interrupt(number := signal.Signals(loop.signals[0]))
            if self._stop_hosted:  # After the signal, or a child would be interrupted twice.
                self._stop_hosted(f"by {number.name}")
        elif session.outcome and session.error and not self._stop_hosted:
            console.quote(str(session.error) if isinstance(session.error, PeerFailed) else f"tracker: {session.error}")
        await children.end(self._work.grace)
        if link.is_restarting and not loop.signals:
            return None
        return _exit_status(session.outcome, range(seat.rank, seat.rank + self._work.seats), children.statuses)

    def _link(self) -> Link:
        flags, work = self._plan.flags, self._work
        join = pb.Join(role=pb.Join.LAUNCHER, seats=work.seats, task_id=self._plan.task_id, grace=work.grace)
        join.world_size = flags.get("world_size", 0)
        # A hosted tracker's --advertise may carry a port, and is what peers dial for this machine in any case.
        advertise = "" if self._stop_hosted and "advertise" in flags else flags.get("advertise")
        session = prepare(join, self._target, advertise=advertise, timeout=flags.get("timeout"))
        speak = (lambda text: None) if self._stop_hosted else say
        return Link(session, Dialer(self._target), on_change=self._loop.wake, on_look=self._look, say=speak)

    def _look(self, look: pb.Look) -> None:
        """On the link's thread. It may come before the loop has seen the assignment."""
        self._loop.events.call_soon_threadsafe(self._look_when_started, look)

    def _look_when_started(self, look: pb.Look) -> None:
        if self._children:
            self._children.sampling.look(look)
        else:
            self._loop.events.call_later(_START_SECONDS, self._look_when_started, look)

    def _unseated(self, outcome: pb.Down | None, error: TrackerError) -> int:
        if outcome and outcome.refusal.unneeded:
            say("the job has finished, and did not need this spare")
            return 0
        if not (self._stop_hosted and outcome):
            raise error
        if not outcome.HasField("refusal"):  # Otherwise the job goes on without this launcher's seats.
            self._stop_hosted("because its launcher has given up")
        return 1

    async def _await_outcome(self, link: Link, children: Children) -> None:
        loop = self._loop

        def is_decided() -> bool:
            children.forget_ended_groups()
            return bool(loop.signals or link.session.outcome)

        await loop.until(lambda: is_decided() or link.is_lost or not children.running)
        if link.is_lost and children.running:
            say(f"{link.session.error}. This machine's processes go on.")
            await loop.until(lambda: is_decided() or not children.running)
        if not await loop.until(lambda: is_decided() or link.is_lost, _QUIET_WAIT_SECONDS):
            say("this machine's processes have ended; waiting for the rest of the job")
            await loop.until(lambda: is_decided() or link.is_lost)

    async def _leave(self, link: Link, wait_for_lines: bool) -> None:
        loop = self._loop
        if not loop.signals:
            left = in_thread(partial(link.leave, wait_for_lines=wait_for_lines))
            left.add_done_callback(lambda left: loop.wake())
            await loop.until(lambda: left.done() or loop.signals)
        if loop.signals:
            await in_thread(partial(link.leave, hurried=True))


def _open_local_socket(loop: Loop, seats: int) -> LocalSocket | None:
    try:
        return LocalSocket(loop, seats)
    except OSError as error:
        say(f"warning: no probes, because no local socket can be made ({error}); set TMPDIR to a writable folder")
        return None


def _exit_status(outcome: pb.Down | None, ranks: range, statuses: dict[int, int]) -> int:
    if outcome is None:  # The tracker is lost, so only the children can tell.
        status = next(filter(None, statuses.values()), 0)
    elif outcome.HasField("failure") and not outcome.failure.no_culprit and outcome.failure.rank in ranks:
        status = statuses.get(outcome.failure.rank - ranks.start) or outcome.failure.status or 1
    else:
        status = 0 if outcome.HasField("finished") else 1
    return 128 - status if status < 0 else status
