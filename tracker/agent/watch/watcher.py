"""Watches one generation's seats, and tells the tracker only what changes."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from tracker.agent.proxy.server import Proxy
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Runner
from tracker.agent.watch.probe_socket import ProbeSocket
from tracker.agent.watch.progress import ProgressReader
from tracker.agent.watch.seat import WatchedSeat
from tracker.tasks import Tasks, in_thread
from tracker_proto import limits
from tracker_proto.limits import pace_interval
from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._common import console, procfs, stacks, tcp
from worker._watch import scopes, spending

if TYPE_CHECKING:
    from tracker.agent.machine.gpu_watch import GpuUse
    from tracker.agent.training.watch import TrainingWatch

_T = TypeVar("_T")
_CHECK_SECONDS = 1.0
_FIRST_CHECK_SECONDS = 0.3
_TREE_CHECKS = 3
_TRAFFIC_CPU_SHARE = 0.002
_PROMPT_SECONDS, _LOOK_SECONDS = 0.25, 1.3
_SPIES_AT_ONCE = 4
_SEATS_PER_MESSAGE = 64


class SeatWatcher:
    def __init__(
        self,
        loop: Loop,
        runner: Runner,
        tasks: Tasks,
        probes: ProbeSocket | None,
        link: Link,
        proxy: Proxy | None,
        progress: ProgressReader,
        *,
        on_inquiry: Callable[[], None] = lambda: None,
        explain: Callable[[int, pb.Raised], None] = lambda seat, raised: None,
        gpus: "Callable[[], Sequence[GpuUse]]" = list,
    ) -> None:
        """`on_inquiry` is called when the tracker looks for the cause of a failure, before that is answered.

        `explain` adds what the machine shows to a seat's exception.
        """
        self.gpus = gpus
        self._on_inquiry = on_inquiry
        self._explain = explain
        self._training: TrainingWatch | None = None
        self._harmless = console.Harmless()
        self._loop = loop
        self._runner = runner
        self._tasks = tasks
        self._probes = probes
        self._link = link
        self._proxy = proxy
        self._progress = progress
        self._window_seconds = pace_interval(link.session.welcome.slow_window, link.seat().world_size)
        self._measures_pace = spending.glances_per_second(link.session.welcome.slow_window) > 0
        self._views: dict[int, WatchedSeat] = {}
        self._tree = procfs.ProcessTree()
        self._traffic_due = 0.0
        self._now = loop.clock.now
        tasks.spawn(self._check_forever())
        if self._measures_pace:
            tasks.spawn(self._pace_forever())

    def add(
        self,
        seat: int,
        pid: int,
        on_stuck_exit: Callable[[], None],
        on_rank: Callable[[int, bool], None] = lambda pid, runs: None,
        read_lines: Callable[[], list[tuple[str, float]]] = list,
    ) -> WatchedSeat:
        welcome, window = self._link.session.welcome, self._new_window()
        view = WatchedSeat(self._loop, self._runner, seat, pid, welcome, window, on_stuck_exit, on_rank, read_lines)
        self._views[seat] = view
        if self._probes:
            self._probes.greeters[self._ticket(seat)] = view.greet
        return view

    def view_of(self, seat: int) -> WatchedSeat | None:
        return self._views.get(seat)

    def remove(self, seat: int) -> None:
        """After taking in all that its processes have sent."""
        if not (view := self._views.pop(seat, None)):
            return
        if self._probes:
            self._probes.catch_up()
            del self._probes.greeters[self._ticket(seat)]
        view.catch_up()
        view.close()
        self._tell_progress([view], is_urgent=True)
        self._tell_training([view], is_ending=True)
        if view.last_signs().uncaught or view.last_signs().crash:  # The call that it has failed in may explain that.
            self._tell(0, [view.answer(self._progress.rose_at(seat), self._loop.clock.real())])

    async def answer(self, looks: "asyncio.Queue[pb.Look]") -> None:
        while True:
            look = await looks.get()
            self._tasks.spawn(self._profile(look) if look.profile_seconds else self._answer(look))

    def close(self) -> None:
        for seat in list(self._views):
            self.remove(seat)

    def _ticket(self, seat: int) -> str:
        return seat_ticket(self._link.session.join.incarnation, self._link.seat().rank + seat)

    async def _check_forever(self) -> None:
        stream, harmless = 0, console.Harmless()
        await asyncio.sleep(_FIRST_CHECK_SECONDS)
        async with Tasks(console.report_crash) as spies:
            for number in itertools.count():
                earlier, stream = stream, self._link.stream_number
                with harmless:
                    self._check(spies, is_new_stream=stream != earlier, reads_tree=number % _TREE_CHECKS == 0)
                await asyncio.sleep(_CHECK_SECONDS)

    def _check(self, spies: Tasks, is_new_stream: bool, reads_tree: bool) -> None:
        views = list(self._views.values())
        self._read_machine(views, reads_tree, reads_traffic=self._now() >= self._traffic_due)
        for view in views:
            if is_new_stream:
                view.observer.forget_told()
            if len(spies.running) < _SPIES_AT_ONCE and view.is_due_for_spy():
                spies.spawn(view.spy())
        if is_new_stream:
            self._progress.forget_told()
        self._tell_progress(views)
        if self._measures_pace:
            with self._harmless:
                self._read_training(views, is_new_stream)
            self._tell_training(views)
        self._tell(0, [change for view in views if (change := view.change(self._progress.rose_at(view.seat)))])

    def _tell_progress(self, views: list[WatchedSeat], is_urgent: bool = False) -> None:
        try:
            self._progress.read(views, self._now())
            if news := self._progress.news(self._now(), is_urgent):
                self._link.tell_seen(news)
        except Exception as error:  # A rank's end is being reported, and no guess at its step may stop that.
            console.report_crash(error)

    def _read_training(self, views: list[WatchedSeat], is_new_stream: bool) -> None:
        session, now = self._link.session, self._now()
        if not self._training:
            from tracker.agent.training.watch import TrainingWatch  # Loaded only now, so that it delays no start.

            self._training = TrainingWatch(self._link.seat(), session.join.machine, session.welcome.slow_window, now)
        if is_new_stream:
            self._training.forget_told()
        self._training.read_machine([view.sight() for view in views], self.gpus(), now)

    def _tell_training(self, views: list[WatchedSeat], is_ending: bool = False) -> None:
        if not self._training:
            return
        for batch in _batches(views):
            with self._harmless:
                if (news := self._training.news([view.sight() for view in batch], self._now(), is_ending)).ListFields():
                    self._link.tell_seen(news)

    def _new_window(self) -> spending.Window | None:
        return spending.Window(self._window_seconds, self._now()) if self._measures_pace else None

    async def _pace_forever(self) -> None:
        """In a large job each launcher has its own phase, so that the tracker hears an even stream."""
        if self._window_seconds > self._link.session.welcome.slow_window:
            seat = self._link.seat()
            await asyncio.sleep(self._window_seconds * seat.rank / seat.world_size)
        while True:
            await asyncio.sleep(self._window_seconds)
            ended = {number: view.window for number, view in self._views.items() if view.window}
            for view in self._views.values():
                view.window = self._new_window()
            for paces in _batches(await in_thread(_paces, ended)):
                self._link.tell_seen(pb.Seen(paces=paces))

    async def _profile(self, look: pb.Look) -> None:
        views, seconds = self._asked_for(look), min(look.profile_seconds, limits.PROFILE_SECONDS)
        spent = await asyncio.gather(*(view.profile(seconds) for view in views))
        profiles = await in_thread(lambda: [spending.profile(spots) for spots in spent])
        self._tell(
            look.request, [pb.Activity(seat=view.seat, profile=one) for view, one in zip(views, profiles, strict=True)]
        )

    def _asked_for(self, look: pb.Look) -> list[WatchedSeat]:
        return [self._views[seat] for seat in look.seats or self._views if seat in self._views]

    def _read_machine(self, views: list[WatchedSeat], reads_tree: bool, reads_traffic: bool) -> None:
        """The cost of traffic grows with the machine's connections and the ranks' descriptors, so it is rationed."""
        still = [view for view in views if view.observer.needs_usage(self._now())]
        if still and reads_tree:
            self._tree.refresh()
        for view in views:
            view.read_usage(self._tree)
        if still and reads_traffic:
            began, by_socket = time.thread_time(), tcp.bytes_by_socket()
            for view in still:
                view.read_traffic(by_socket)
            gap = (time.thread_time() - began) / _TRAFFIC_CPU_SHARE
            self._traffic_due = self._now() + min(gap, self._link.session.welcome.report_after - _CHECK_SECONDS)

    async def _answer(self, look: pb.Look) -> None:
        """Those that are quick to answer are told at once, so that one that is stuck delays no verdict."""
        views, asked_at = self._asked_for(look), self._loop.clock.real()
        self._tell_progress(views, is_urgent=True)
        if look.for_blame:
            self._on_inquiry()
            self._tell_training(views, is_ending=True)
        self._read_machine(views, reads_tree=True, reads_traffic=True)
        pending = {self._tasks.spawn(view.refresh(look.for_blame)): view for view in views}
        read = [view for view in views if look.with_locals or (view.stands_alone and not look.for_blame)]
        variables = {view.seat: self._tasks.spawn(view.read_locals()) for view in read}
        for seconds, is_last in ((_PROMPT_SECONDS, False), (_LOOK_SECONDS - _PROMPT_SECONDS, True)):
            if pending:
                await asyncio.wait(pending, timeout=seconds)
            ready = [pending.pop(task) for task in list(pending) if task.done() or is_last]
            activities = await self._describe(ready, look.brief, asked_at)
            for activity in [one for one in activities if one.seat in variables]:
                activity.clues = scopes.clues(found := await variables[activity.seat])
                activity.scopes.extend(found if look.with_locals else ())
            self._tell(look.request, activities, more=bool(pending))
            if not pending:
                return

    async def _describe(self, views: list[WatchedSeat], brief: bool, asked_at: float) -> list[pb.Activity]:
        seen = [(view.answer(self._progress.rose_at(view.seat), asked_at), *view.observer.stacks()) for view in views]
        for activity, _, _ in seen:
            self._explain(activity.seat, activity.raised)

        def describe() -> list[pb.Activity]:
            for activity, main, others in seen:
                if not (brief and activity.wait.op):
                    activity.stack, activity.more_stacks = stacks.describe(main), stacks.describe_others(others)
            return [activity for activity, _, _ in seen]

        activities = await in_thread(describe)  # It reads source files, which may be on a filesystem that hangs.
        await asyncio.gather(*(self._ask_library(activity) for activity, main, _ in seen if not main))
        return activities

    async def _ask_library(self, activity: pb.Activity) -> None:
        if not self._proxy or activity.process == pb.Activity.STOPPED:
            return
        if own := await self._proxy.stack_of(activity.seat):
            activity.where, activity.stack, activity.more_stacks = own.where, own.stack, own.more_stacks

    def _tell(self, request: int, activities: list[pb.Activity], more: bool = False) -> None:
        batches = _batches(activities)
        if request and not batches:  # A look is answered even with no seats.
            batches = [[]]
        for batch in batches:
            self._link.tell_seen(pb.Seen(request=request, seats=batch, more=more or batch is not batches[-1]))


def _batches(seats: list[_T]) -> list[list[_T]]:
    return [seats[start : start + _SEATS_PER_MESSAGE] for start in range(0, len(seats), _SEATS_PER_MESSAGE)]


def _paces(windows: dict[int, spending.Window]) -> list[pb.Pace]:
    return [pace for seat, window in windows.items() if (pace := window.pace(seat))]
