"""Plays a trace through the launcher's watching and the tracker's core, on a fake clock.

`python -m benchmarks.replay TRACE` prints what the tracker says of it.
"""

import collections
import contextlib
import heapq
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks import trace_file
from benchmarks.hang_judge import Report
from benchmarks.hang_model import HEALTHY_WARN, TIMEOUT, WARN
from benchmarks.trace_file import Span, Trace
from tracker.agent.children import postmortem
from tracker.agent.machine.gpu_watch import GpuUse
from tracker.agent.training import cores
from tracker.agent.watch import py_spy
from tracker.agent.watch.progress import ProgressReader
from tracker.agent.watch.watcher import SeatWatcher
from tracker.core import recovery
from tracker.core.blame import causes
from tracker.core.model import events, notices
from tracker.core.model.rules import Rules
from tracker.telling.describe import describe
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import procfs, stacks, tcp
from worker._common.timeouts import on_wire

_TICK_SECONDS, _ANSWER_SECONDS = 0.05, 0.3
_AFTERWARDS_SECONDS = 2.0  # A recording ends with its verdict, which another clock may reach a moment later.
_BETWEEN_CASES_SECONDS = 1.5  # Until then, the latest samples may be those of the last case.
_RUN_UP_SECONDS = 6
_TOLD = (notices.Stalled, notices.Waiting, notices.Moving, notices.Blamed)


class Replay:
    """One launcher with all the seats. Its tracker comes at `since`, so that a case is played whatever went before."""

    def __init__(self, trace: Trace, since: float = 0, **rules: float) -> None:
        self.now = 0.0
        self.told: list[tuple[float, notices.Notice]] = []
        self.warnings: list[pb.Warning] = []
        self.views = {}
        self.job = None
        self._size = sum(event[1] == "start" for event in trace.events)
        self._rules = Rules(self._size, self._size, preflight="off", **{"slow_window": math.inf, **rules})
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._peers, self._usage, self._traffic, self._families = {}, {}, {}, {}
        self._placements: dict[int, cores.Placement] = {}
        self._unread = collections.defaultdict(list)
        self._recent = collections.defaultdict(lambda: collections.deque(maxlen=limits.LAST_LINES))
        self._progress = ProgressReader(range(self._size), self._size, "node", "", set(), 0)
        self._watcher = self._make_watcher()
        start = max(since - _RUN_UP_SECONDS, 0)
        for at, kind, *values in trace.events:
            if at >= start or kind not in ("usage", "message") or "stack" in values[-1]:  # A stack is sent only once.
                self._at(at, lambda kind=kind, values=values: getattr(self, f"_on_{kind}")(*values))
        self._at(since, self._start_tracker)
        self._at(start + 0.3, self._check)

    def run(self, until: float) -> "Replay":
        with self._machine():
            while self._queue and self._queue[0][0] <= until:
                self.now, _, action = heapq.heappop(self._queue)
                action()
        return self

    def reports(self, began: float = 0) -> list[Report]:
        return [Report(at - began, describe(notice, math.inf).text) for at, notice in self.told]

    def _at(self, at: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (at, next(self._order), action))

    def _make_watcher(self) -> SeatWatcher:
        later = SimpleNamespace(call_later=lambda seconds, action: None)
        clock = SimpleNamespace(now=lambda: self.now, real=lambda: self.now, held_for=lambda: 0)
        loop = SimpleNamespace(clock=clock, changed=lambda: None, events=later)
        welcome = pb.Welcome(report_after=self._rules.report_after, slow_window=on_wire(self._rules.slow_window))
        link = SimpleNamespace(
            session=SimpleNamespace(welcome=welcome, join=pb.Join(machine="node")),
            seat=lambda: pb.Assignment(world_size=self._size),
            tell_seen=self._tell,
        )
        self._tasks = SimpleNamespace(spawn=lambda work: work.close(), running=())
        return SeatWatcher(loop, None, self._tasks, None, link, None, self._progress)

    @contextlib.contextmanager
    def _machine(self) -> Iterator[None]:
        def sockets_of(pids):
            return set(self._traffic.get(pids[0], ()))

        def bytes_by_socket():
            return {socket: size for own in self._traffic.values() for socket, size in own.items()}

        def placement(pids):
            busy = {pid: own for one in self._placements.values() for pid, own in one.busy.items() if pid in pids}
            return min(self._placements.values(), key=lambda one: one.machine, default=unconfined)._replace(busy=busy)

        unconfined = cores.Placement(0, 0, {})
        with (
            mock.patch.object(cores, "read", placement),
            mock.patch.object(
                procfs, "usage_of", lambda pids: {pid: self._usage[pid] for pid in pids if pid in self._usage}
            ),
            mock.patch.multiple(
                procfs.ProcessTree, refresh=lambda _: None, family=lambda _, pid, most: self._families.get(pid, [pid])
            ),
            mock.patch.multiple(tcp, sockets_of=sockets_of, bytes_by_socket=bytes_by_socket),
            mock.patch.object(py_spy, "program", lambda: None),
        ):
            yield

    # ---- The tracker ----

    def _start_tracker(self) -> None:
        self.job = recovery.restore(self._rules, {}, self.now)
        join = pb.Join(incarnation="launcher", role="LAUNCHER", seats=self._size, machine="node")
        self._handle(events.Joined(join, "127.0.0.1"))
        self._watcher._check(self._tasks, is_new_stream=True, reads_tree=True)
        self._tick()

    def _tick(self) -> None:
        self._handle(events.Tick())
        self._at(self.now + _TICK_SECONDS, self._tick)

    def _handle(self, event: events.Event) -> None:
        if self.job:
            step = self.job.handle(event, self.now)
            self.told += [(self.now, notice) for notice in step.notices if isinstance(notice, _TOLD)]
            self.warnings += [notice.warning for notice in step.notices if isinstance(notice, notices.Warned)]
            for look in (send.message.look for send in step.sends if send.message.HasField("look")):
                self._at(self.now + _ANSWER_SECONDS, lambda request=look.request: self._answer(request))

    def _tell(self, seen: pb.Seen) -> None:
        for activity in seen.seats:
            if activity.raised.cause:
                causes.classify_raised(activity.raised)
        self._handle(events.Received("launcher", pb.Up(seen=seen)))

    # ---- The launcher ----

    def _check(self) -> None:
        self._watcher._check(self._tasks, is_new_stream=False, reads_tree=True)
        self._at(self.now + 1, self._check)

    def _answer(self, request: int) -> None:
        views = list(self._watcher._views.values())
        self._watcher._tell_progress(views, is_urgent=True)
        self._watcher._read_machine(views, reads_tree=True, reads_traffic=True)
        answers = [view.answer(self._progress.rose_at(view.seat), self.now - _ANSWER_SECONDS) for view in views]
        for view, answer in zip(views, answers, strict=True):
            main, others = view.observer.stacks()
            answer.stack, answer.more_stacks = stacks.describe(main), stacks.describe_others(others)
        self._tell(pb.Seen(request=request, seats=answers))

    def _on_start(self, rank, seat, pid):
        view = self.views[rank] = self._watcher.add(rank, pid, lambda: None)
        view.read_lines = lambda: [(text, self.now - at) for text, at in self._unread.pop(rank, ())]

    def _on_hello(self, rank, pid, is_helper):
        ignore = {"send": lambda data: None, "read": lambda: None, "close": lambda: None, "say_once": print}
        connection = SimpleNamespace(pid=pid, is_open=True, is_scarce=False, **ignore)
        self._peers[pid] = self.views[rank].greet(connection, {"pid": pid, "is_helper": is_helper, "thread": 0})

    def _on_message(self, rank, pid, message):
        self._peers[pid].hear(message)

    def _on_text(self, rank, pid, line):
        self._peers[pid].hear_text(line)

    def _on_hung_up(self, rank, pid):
        self._peers[pid].connection.is_open = False
        self._peers[pid].hung_up()

    def _on_printed(self, rank, size, last_line):
        self.views[rank].printed(size, last_line)

    def _on_lines(self, rank, lines):
        self._unread[rank] += [(text, self.now - age) for text, age in lines]
        self._recent[rank] += [(text, self.now - age, 0, rank, "") for text, age in lines]
        self._handle(events.Logged("launcher", {rank: [pb.Line(time=self.now, text=text) for text, _ in lines]}))

    def _on_usage(self, rank, usage, traffic):
        if family := [*map(int, usage)]:
            self._families[family[0]], self._traffic[family[0]] = family, traffic
            self._usage |= {int(pid): procfs.Usage(*one) for pid, one in usage.items()}

    def _on_machine(self, rank, machine, launcher, busy, gpus):
        busy = {int(pid): frozenset(own) for pid, own in busy.items()}
        self._placements[rank] = cores.Placement(machine, launcher, busy)
        uses = [GpuUse(*facts, {int(rank): size for rank, size in held.items()}) for *facts, held in gpus]
        self._watcher.gpus = lambda: uses

    def _on_spied(self, rank, stack):
        self.views[rank].observer.hear_stack([tuple(frame) for frame in stack], self.now)

    def _on_exit(self, rank, status, abort):
        self._watcher.remove(rank)
        report, age = postmortem.examine(status, self.views[rank].last_signs(), None, self._recent[rank], abort)
        report.seat, report.age = rank, age
        causes.classify(report, [line.text for line in report.last_lines])
        self._handle(events.Received("launcher", pb.Up(exit=report)))


def play_case(trace: Trace, span: Span, **rules: float) -> Replay:
    since = 0 if span == trace.spans[0] else span.began + _BETWEEN_CASES_SECONDS
    is_last = span == trace.spans[-1] and not rules
    return Replay(trace, since, **rules).run(span.until + (_AFTERWARDS_SECONDS if is_last else 0))


def play_healthy(trace: Trace) -> Replay:
    return Replay(trace, hang_warn=HEALTHY_WARN, hang_timeout=HEALTHY_WARN).run(trace.events[-1][0])


if __name__ == "__main__":
    loaded = trace_file.load(Path(sys.argv[1]))
    for one in loaded.spans or [None]:
        played = play_case(loaded, one, hang_warn=WARN, hang_timeout=TIMEOUT) if one else play_healthy(loaded)
        for report in played.reports(one.began if one else 0):
            print(f"{one.case if one else ''} {report.seconds:.1f} s: {report.text}")
