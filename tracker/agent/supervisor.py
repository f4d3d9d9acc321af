"""Sees one generation through on this machine: when its children must end, and whether they may save first."""

import signal
import time
from typing import Protocol

from tracker.agent.children.group import ChildGroup
from tracker.agent.setup.spec import WorkerSpec
from tracker.agent.system.loop import Loop
from tracker_proto import features
from tracker_proto.errors import PeerFailed
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import exits
from worker._client.link import Link
from worker._client.session import State
from worker._common import console
from worker._common.console import say
from worker._common.dates import dated
from worker._common.reports import describe_wind_down

_QUIET_WAIT_SECONDS = 10.0
_ANSWER_SECONDS = 5.0


class Hosted(Protocol):
    """A tracker in the launcher's own process."""

    @property
    def leads(self) -> bool: ...

    process: str
    """Its name for a Join, if other launchers stand by for it. Otherwise it is empty, and the job ends with it."""

    def begin_stop(self, how: str) -> None: ...


class Supervisor:
    def __init__(self, loop: Loop, link: Link, children: ChildGroup, work: WorkerSpec, hosted: Hosted | None) -> None:
        self._loop = loop
        self._link = link
        self._session = link.session
        self._children = children
        self._work = work
        self._hosted = hosted
        self._can_plan = features.PLANNED_ENDS in link.session.welcome.features
        self._has_told_signal = self._has_told_outcome = False
        self._ended: dict[bool, list[int]] = {True: [], False: []}  # Ranks, by whether they were in time.

    async def run(self) -> None:
        """Returns once no child is left, and the outcome is known or out of reach."""
        loop, session = self._loop, self._session
        await self._wait_while_children_run()
        if loop.signals:
            self._tell_signal()
            await self._end_as_planned(loop.signals[0])
        elif session.outcome:
            await self._end_after(session.outcome)
        elif session.wind_down:
            await self._wind_down(session.wind_down)
        else:
            await self._end_without_tracker()
        await self._await_outcome()
        self._tell_outcome()
        if any(self._ended.values()) and not self._leaves_story_to_tracker:
            say(describe_wind_down(self._ended[True], self._ended[False], self._work.grace))

    @property
    def _leaves_story_to_tracker(self) -> bool:
        """A launcher leaves the telling of the job's story to a tracker that shares its stderr."""
        return self._work.is_remote or self._hosts_tracker

    @property
    def _hosts_tracker(self) -> bool:
        return self._hosted is not None and self._hosted.leads

    async def _wait_while_children_run(self) -> None:
        loop, link, session, children = self._loop, self._link, self._session, self._children

        def must_end() -> bool:
            children.release_ended_groups()
            if self._work.kills_when_lost and session.may_be_given_up(time.monotonic()):
                return True
            is_hopeless = link.is_lost and (any(children.statuses.values()) or not children.running)
            return bool(loop.signals or session.outcome or session.wind_down or is_hopeless)

        await loop.until(lambda: must_end() or link.is_lost or not children.running)
        if not must_end() and link.is_lost:
            say(f"{session.error}. This machine's processes go on.")
            await loop.until(lambda: must_end() or not children.running)
        if not await loop.until(must_end, _QUIET_WAIT_SECONDS):
            say("this machine's processes have ended; waiting for the rest of the job")
            await loop.until(must_end)

    # ---- The four ways to end ----

    async def _end_as_planned(self, number: int) -> None:
        def is_hurried() -> bool:
            self._tell_signal()
            return len(self._loop.signals) > 1

        await self._children.end(number, self._work.grace, is_hurried, self._report_planned)

    async def _wind_down(self, why: str) -> None:
        self._children.stop_reporting()
        if not self._leaves_story_to_tracker:
            say(f"asking every rank to end: {why}")
        if await self._may_save():
            await self._end_as_planned(signal.SIGTERM)
        else:
            await self._kill()

    async def _end_after(self, outcome: pb.Down) -> None:
        self._tell_outcome()
        failure = outcome.failure
        is_replaced = failure.restarting or failure.generation > self._link.seat().generation
        if is_replaced and not await self._may_save():
            await self._kill()
        else:
            await self._terminate()

    async def _end_without_tracker(self) -> None:
        children, session = self._children, self._session
        if not children.running:
            await self._terminate()
            return
        is_failing = any(children.statuses.values())
        why = "one of them has failed" if is_failing else "of --on-lost-tracker kill"
        for seat in children.unfinished if not is_failing else ():
            children.fail(seat, exits.failure("its launcher lost the tracker, and killed it", status=1))
        if is_failing and not (session.was_cut_off and self._link.seat().may_form_again):
            say(f"ending this machine's processes, because the tracker is lost and {why}")
            await self._terminate()
        else:
            await self._kill(f"the tracker is lost, and {'' if is_failing else 'because '}{why}")

    async def _terminate(self) -> None:
        def is_hurried() -> bool:  # A scheduler's SIGTERM asks for what is already under way.
            return self._loop.signals not in ([], [signal.SIGTERM])

        await self._children.end(signal.SIGTERM, self._work.grace, is_hurried, lambda seat, is_in_time: None)

    async def _kill(self, why: str = "their generation is over") -> None:
        has_children = bool(self._children.running)
        await self._children.end(signal.SIGKILL, 0, lambda: True, lambda seat, is_in_time: None)
        if has_children:
            say(f"killed this machine's processes at once, so that they save nothing over a later generation: {why}")

    # ---- With the tracker ----

    async def _may_save(self) -> bool:
        """What we have just read may be old, as after a cut link or a freeze. Only a fresh answer proves otherwise."""
        session = self._session
        if not self._can_plan:
            return True
        self._link.ask_grace()
        await self._loop.until(lambda: session.grace is not None or session.state is State.CLOSED, _ANSWER_SECONDS)
        return bool(session.grace)

    def _tell_signal(self) -> None:
        """Before any child can report the signal as its own fault."""
        if self._has_told_signal or not self._loop.signals:
            return
        self._has_told_signal, number = True, signal.Signals(self._loop.signals[0])
        if self._hosted and not self._hosted.process:
            self._hosted.begin_stop(f"by {number.name}")
            return
        cause = f"its launcher got {number.name}"
        self._link.depart(exits.failure(cause, status=-number))
        for seat in self._children.running if not self._can_plan else ():
            self._children.report(seat, exits.failure(cause, status=-number))

    def _report_planned(self, seat: int, is_in_time: bool) -> None:
        self._ended[is_in_time].append(self._link.seat().rank + seat)
        if self._can_plan:
            self._children.report(seat, pb.Exit(was_asked=True, cause="" if is_in_time else "it had to be killed"))

    async def _await_outcome(self) -> None:
        loop, link, session = self._loop, self._link, self._session

        def is_decided() -> bool:
            self._tell_signal()
            # Other machines' ranks need the tracker while they save.
            is_leaving = len(loop.signals) > self._hosts_tracker
            return bool(is_leaving or session.outcome or session.state is State.CLOSED)

        await loop.until(lambda: is_decided() or link.is_lost)
        has_failed = any(self._children.statuses.values())
        may_return = session.was_cut_off and link.seat().may_form_again and not self._work.is_remote
        if not is_decided() and has_failed and may_return:
            say(f"waiting up to {session.timeouts.reconnect:g} s for the tracker, to join its next generation")
            await loop.until(is_decided, session.timeouts.reconnect)

    def _tell_outcome(self) -> None:
        error = self._session.error
        if self._session.outcome and error and not (self._has_told_outcome or self._leaves_story_to_tracker):
            self._has_told_outcome = True
            console.quote(dated(str(error) if isinstance(error, PeerFailed) else f"tracker: {error}"))
