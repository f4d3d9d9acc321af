"""Turns one seat's samples, use of the machine and output into its state, with no I/O."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences, stacks
from worker._common.procfs import Usage
from worker._common.text import quotable
from worker._probe.waits import Frame, find_wait
from worker._watch import helpers
from worker._watch.samples import Sample
from worker._watch.state import NOT_KNOWN, WORK, Place, RankState, RunState, Sign
from worker._watch.usage import Meter

SILENT_SECONDS = 2.5
_STILL_SECONDS = 1.0
_LATELY_SECONDS = 2.0  # A sign that goes on has been seen within this time.
_STOPPED_SECONDS = 1.2
_AFTERMATH_SECONDS = 5.0  # A rank that advances this long after its timeout has got over it.
_MOST_PAUSES = 256


class Observer:
    def __init__(self, seat: int, pid: int, report_after: float, now: float) -> None:
        self.seat = seat
        self.pid = pid
        self.sample = Sample.unknown(now)
        self.others: Sequence[Sample] = ()
        """The latest samples of the seat's other Python processes."""
        self.rose_at = -math.inf
        """When any counter that it prints last rose."""
        self.crash: list[Frame] = []
        """The main thread's stack as the process died."""
        self._report_after = report_after
        self._is_probed = self._is_traced = self._reads_pipe = False
        self._heard_at = self._printed_at = now
        self._last_line = ""
        self._stopped_at = self._timed_out_since = self._timed_out_at = NOT_KNOWN
        self._meter = Meter(now)
        self._pause: tuple[float, int] = now, 0
        self._pauses: dict[int, float] = {}
        self._told: tuple[int, RankState] | None = None

    def hear(self, sample: Sample, now: float, *, is_probed: bool = True) -> None:
        """A probe reports every second, so its silence means something. Samples from outside come when they come."""
        self.sample, self._heard_at, self._is_probed = sample, now, is_probed

    def hear_stack(self, stack: list[Frame], now: float) -> None:
        """Takes a stack that was read from outside."""
        if self._is_probed or self.sample.is_leaving:  # What the probe said last still holds.
            self.sample = replace(self.sample, stack=stack)
        else:  # With no counts, a process that is quiet and where it was has not moved.
            since = now - self.quiet_for(now) if self.sample.stack in ([], stack) else now
            self.hear(Sample.standing(stack, since), now, is_probed=False)

    def lose_probe(self, now: float) -> None:
        self.hear(Sample.unknown(now), now, is_probed=False)

    def printed(self, size: int, last_line: str, now: float) -> None:
        self._printed_at, self._last_line = now, last_line or self._last_line
        self._meter.printed(size)

    def read_lines(self, lines: Iterable[tuple[str, float]], now: float) -> None:
        """NCCL's watchdog prints its timeout a minute before it ends the process."""
        for text, age in lines:
            if self._timed_out_at == NOT_KNOWN and (seconds := consequences.watchdogs_seconds(text)):
                self._timed_out_at, self._timed_out_since = now - age, now - age - seconds

    def needs_usage(self, now: float) -> bool:
        last, wait = self.sample.last, self.sample.wait
        since = min(last[Sign.ADVANCED], last[Sign.RAN], wait.since if wait else now)
        return not self._is_probed or now - since >= _STILL_SECONDS

    def use(self, family: Mapping[int, Usage], now: float) -> None:
        """Takes the usage of the seat's process and its descendants, by pid. It is empty if it was not read."""
        if self._meter.use(family, now) and self.sample.is_readable and not (self._is_probed or self.sample.is_leaving):
            self.lose_probe(now)  # A stack that was read from outside holds only while the process is at rest.
        states = {one.state for one in family.values()}
        self._is_traced, self._reads_pipe = "t" in states, self.pid in family and family[self.pid].reads_pipe
        if "T" not in states or (self._is_probed and now - self._heard_at <= _STOPPED_SECONDS):
            self._stopped_at = NOT_KNOWN
        else:
            self._stopped_at = min(self._stopped_at, self._heard_at + 1 if self._is_probed else now)

    def use_network(self, by_socket: Mapping[int, int], now: float) -> None:
        lately = now - _LATELY_SECONDS
        self._meter.use_network(by_socket, self.sample.last[Sign.SPIN] < lately < self.sample.woke_at, now)

    def is_unresponsive(self, now: float) -> bool:
        return self._is_probed and now - self._heard_at > SILENT_SECONDS

    def quiet_for(self, now: float) -> float:
        last = self._meter.last
        return max(now - max(last[Sign.CPU], last[Sign.DATA]), 0)

    def lifeless_for(self, now: float, signalled_at: float) -> float:
        """How long it has shown nothing that a save would.

        A busy CPU is no such sign inside a collective, or under the stack that it had before the signal: Python has
        then run no handler.
        """
        state = self.state(now)
        went_silent = state.process is RunState.UNRESPONSIVE and self._heard_at + 1 > signalled_at
        may_save = not state.is_readable or state.is_leaving or went_silent
        signs = [Sign.DATA, Sign.TRAFFIC, Sign.OUTPUT]
        if state.wait:
            return max(now - max(state.wait.since, state.last_of(*signs)), 0)
        if may_save or state.last_of(Sign.NEW_STACK) > signalled_at:
            signs.append(Sign.CPU)
        if state.is_readable and not state.is_leaving:
            signs += [Sign.ADVANCED, *WORK, *([Sign.RAN] if Sign.CPU in signs else [])]
        return max(now - state.last_of(*signs), 0)

    def state(self, now: float) -> RankState:
        sample, process = self.sample, self._process(now)
        awaited = helpers.awaited_by(sample, self.others, self._reads_pipe)
        ranks = awaited.ranks if awaited else ()
        waits = [one.wait for one in ranks if one.wait]
        wait = sample.wait
        if ranks and len(waits) == len(ranks):  # Their ranks are not the job's, so the operation is all that we know.
            wait = max(waits, key=lambda one: one.since)._replace(group="", members=(), sends_to=(), receives_from=())
        last = self._signs(process, awaited)
        has_recovered = last[Sign.ADVANCED] > self._timed_out_at + _AFTERMATH_SECONDS
        return RankState(
            process,
            self._place(awaited, waits[0].op if waits and not wait else ""),
            wait,
            last,
            sample.counts or ({"its own": max(sum(one.counts.values()) for one in ranks)} if ranks else {}),
            sample.counted_groups,
            sample.counts_batches,
            sample.calls,
            sample.recorder_variable,
            self._timed_out_since if sample.counts and not has_recovered else NOT_KNOWN,
            sample.is_readable,
            sample.is_leaving,
        )

    def answer(self, now: float) -> pb.Activity:
        """All that is known, for a look. The tracker takes it for the latest, however the seat goes on."""
        self.forget_told()
        activity = self._encode(self.state(now), now)
        activity.last_line = quotable(self._last_line)
        if self.sample.raised:
            activity.raised.CopyFrom(self.sample.raised)
            activity.raised.age += now - self._heard_at
        return activity

    def change(self, now: float) -> pb.Activity | None:
        """Returns what the tracker does not know yet. A rank that keeps moving, or keeps still, has nothing to tell."""
        state = self.state(now)
        self._note_pause(state)
        state = state.settled(now - self._report_after)
        if self._told and self._told[0] == self.pid and _is_alike(state, self._told[1], self._report_after):
            return None
        self._told = self.pid, state
        return self._encode(state, now)

    def forget_told(self) -> None:
        self._told = None

    def stacks(self) -> tuple[list[Frame], list[tuple[str, list[Frame]]]]:
        """The main one, and the others with their titles."""
        sample = self.sample
        others = [("The operation that it waits for was called at", sample.caller)] if sample.caller else []
        others += [("Another thread", stack) for stack in sample.threads]
        if stacks.waits_for_processes(sample.stack):
            others += [("One of its processes", stacks.own_part(one.stack)) for one in self.others]
        is_held_crash = sample.raised_at and stacks.is_in_debugger(sample.stack)
        return sample.raised_at if is_held_crash else sample.stack, others

    def _encode(self, state: RankState, now: float) -> pb.Activity:
        activity = state.encode(now)
        activity.seat, activity.pid = self.seat, self.pid
        return activity

    def _process(self, now: float) -> RunState:
        if self._is_traced or stacks.is_in_debugger(self.sample.stack):
            return RunState.DEBUGGED
        if self._stopped_at < NOT_KNOWN:
            return RunState.STOPPED
        return RunState.UNRESPONSIVE if self.is_unresponsive(now) else RunState.RUNNING

    def _signs(self, process: RunState, awaited: helpers.Helpers | None) -> dict[Sign, float]:
        sample = self.sample
        last = {**sample.last, **self._meter.last, Sign.OUTPUT: self._printed_at, Sign.HELPER: -math.inf}
        last[Sign.ADVANCED] = max(last[Sign.ADVANCED], self.rose_at)
        last[Sign.RAN] = max(last[Sign.RAN], min(sample.woke_at, self.rose_at))  # A print takes next to no CPU.
        if awaited:
            last |= {sign: at if sign is Sign.CPU else max(at, last[sign]) for sign, at in awaited.last.items()}
            last[Sign.RAN] = max(last[Sign.RAN], last[Sign.ADVANCED])
            if not awaited.ranks and last[Sign.CPU] < NOT_KNOWN:
                last[Sign.HELPER] = last[Sign.CPU]
        elif sample.is_readable:  # What other threads send, such as metrics, is not the rank's work.
            last[Sign.TRAFFIC] = min(last[Sign.TRAFFIC], sample.woke_at)
        if not sample.is_readable:
            last |= dict.fromkeys((Sign.NEW_STACK, Sign.LOOP, Sign.SPIN), last[Sign.CPU])
        if process is RunState.UNRESPONSIVE:  # It cannot say which of its threads is busy.
            last[Sign.SPIN] = last[Sign.CPU]
        if process is RunState.STOPPED:
            last[Sign.RAN] = self._stopped_at
        return last

    def _place(self, awaited: helpers.Helpers | None, helpers_wait_in: str) -> Place:
        sample = self.sample
        if failed_at := self.crash or sample.raised_at:
            return Place(stacks.where(failed_at), stacks.within(failed_at), failed_in=find_wait(failed_at)[1])
        stack = awaited.stack if awaited and awaited.stack else sample.stack
        where = stacks.where(sample.caller or stack)
        if awaited and awaited.stack:
            where += f" ({awaited.role})"
        within = "" if sample.caller else stacks.within(stack)
        usual = self._pauses.get(stacks.key_of(sample.stack), 0)
        return Place(where, within, sample.lock_file, stacks.is_on_socket(stack), helpers_wait_in, usual)

    def _note_pause(self, state: RankState) -> None:
        (began, key), moved_at = self._pause, state.last_of(Sign.ADVANCED, Sign.NEW_STACK)
        if moved_at - began > _LATELY_SECONDS and moved_at < NOT_KNOWN and len(self._pauses) < _MOST_PAUSES:
            self._pauses[key] = max(self._pauses.get(key, 0), moved_at - began)
        self._pause = moved_at, stacks.key_of(self.sample.stack)


def _is_alike(state: RankState, told: RankState, seconds: float) -> bool:
    def gist(one: RankState) -> RankState:
        wait = one.wait._replace(since=0) if one.wait else None
        place = one.place if wait or Sign.NEW_STACK in one.last else Place()
        return replace(one, wait=wait, place=place, last={}, counts=one.counts if Sign.ADVANCED in one.last else {})

    has_same_signs = state.last.keys() == told.last.keys()
    return (
        has_same_signs
        and gist(state) == gist(told)
        and not any(state.last[sign] - at > seconds for sign, at in told.last.items())
    )
