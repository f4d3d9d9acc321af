"""Gathers a window's paces from all ranks, and says when a rank or the whole job is slow."""

import itertools
import math

from tracker.core.group.seats import Seats
from tracker.core.model.context import Alarm, Context
from tracker.core.model.notices import SlowedDown, Straggling
from tracker.core.progress import stragglers
from tracker.core.progress.slowdown import Slowdown
from tracker.core.progress.steps import JobSteps
from tracker_proto.limits import pace_interval
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_rank

_PATIENCE = 1.25  # Intervals to wait for a round that some rank has no part in.
_STRAGGLERS_TOLD = 8
_PACES_MERGED = 256


class Pacing:
    def __init__(self, context: Context, window: float, seats: Seats, steps: JobSteps, told: set[int]) -> None:
        """`told` holds the ranks that are slow by design, which are named once in the whole job."""
        self.stragglers: list[int] = []
        self._context = context
        self._window = window
        self._seats = seats
        self._steps = steps
        self._told_in_job, self._told = told, dict[int, Straggling]()
        self._round: dict[int, pb.Pace] = {}
        self._suspects: dict[int, stragglers.Lag] = {}
        self._slowdown = Slowdown(window, steps)
        self._is_on = window < math.inf
        self._excused_until = -math.inf
        self._alarm = Alarm(context)
        self._arm()

    @property
    def slowdown(self) -> SlowedDown | None:
        return self._slowdown.current

    @property
    def straggling(self) -> list[Straggling]:
        return [self._told[rank] for rank in self.stragglers if rank in self._told]

    def hear(self, rank: int, pace: pb.Pace) -> None:
        if not self._is_on:
            return
        if rank in self._round:
            self._judge()
        self._round[rank] = pace
        if len(self._round) == len(self._seats):
            self._judge()

    def excuse(self) -> None:
        """A window in which a debugger has held a rank says nothing of anybody's speed."""
        self._excused_until = self._context.awake + 2 * pace_interval(self._window, len(self._seats))

    def stop(self) -> None:
        self._alarm.cancel()
        self._is_on, self.stragglers, self._slowdown.current = False, [], None

    def _arm(self) -> None:
        self._alarm.set(_PATIENCE * pace_interval(self._window, len(self._seats)) + 1, self._judge)

    def _judge(self) -> None:
        paces, self._round = self._round, {}
        self._arm()
        if self._context.awake < self._excused_until:
            return
        has_stepped = self._steps.longest_gap(self._window) < self._window / 2
        is_advancing = has_stepped or sum(pace.has_advanced for pace in paces.values()) > len(self._seats) / 2
        self._judge_ranks(paces if is_advancing and len(paces) > len(self._seats) / 2 else {})
        sample = list(itertools.islice(paces.values(), 0, None, len(paces) // _PACES_MERGED + 1))
        if notice := self._slowdown.judge(sample, self._laggard(paces)):
            self._context.emit(notice)

    def _laggard(self, paces: dict[int, pb.Pace]) -> tuple[str, pb.Pace] | None:
        gaps = {rank: lag.gap for rank, lag in self._suspects.items() if lag.where and not lag.is_by_design}
        if not gaps:
            return None
        rank = max(gaps, key=gaps.__getitem__)
        return name_rank(rank, self._seats.role(rank), self._seats.host(rank)), paces[rank]

    def _judge_ranks(self, paces: dict[int, pb.Pace]) -> None:
        earlier, self._suspects = self._suspects, stragglers.find(paces)
        self.stragglers = sorted(self._suspects.keys() & earlier.keys())
        for rank in sorted(self.stragglers, key=lambda rank: -self._suspects[rank].gap):
            lag = self._suspects[rank]
            if rank not in self._told and rank not in self._told_in_job and len(self._told) < _STRAGGLERS_TOLD:
                if lag.is_by_design:
                    self._told_in_job.add(rank)
                host, role = self._seats.host(rank), self._seats.role(rank)
                self._told[rank] = Straggling(
                    rank, host, lag.slowness, lag.where, lag.is_by_design, lag.is_certain, role
                )
                self._context.emit(self._told[rank])
