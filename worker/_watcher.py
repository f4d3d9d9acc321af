"""Tells the tracker where a worker is, for those that have no launcher to do so."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections import Counter

from tracker_proto.pacing import pace_interval
from tracker_proto.v1 import tracker_pb2 as pb
from worker import _process
from worker._client.link import Link
from worker._common import console, procfs, stacks
from worker._common.threads import Background
from worker._probe.frames import stack_of, without_gc
from worker._probe.readers.locals import of_threads
from worker._probe.sampler import PROFILING, Sampler
from worker._probe.waits import Frame, is_users
from worker._watch import scopes, spending
from worker._watch.observer import Observer
from worker._watch.samples import Sample, Spot, describe_stopped

_SAMPLE_SECONDS = 1.0
_samplers: dict[int, Sampler] = {}  # One for each process, by its id.


class Watcher:
    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._looks: queue.SimpleQueue[pb.Look] = queue.SimpleQueue()
        self._is_sampling = False

    def start(self, link: Link) -> None:
        """Only a main thread is sampled. torch's counts are the whole process's, and threads can be hundreds."""
        self._is_sampling = self._thread is threading.main_thread() and link.session.join.role == pb.Join.WORKER
        if self._is_sampling:
            sampler = _samplers.get(os.getpid()) or _samplers.setdefault(os.getpid(), Sampler())
            Background("watch", lambda: self._watch(link, sampler), console.report_crash).try_start()

    def look(self, link: Link, look: pb.Look) -> None:
        if self._is_sampling:
            self._looks.put(look)
        else:
            Background("look", lambda: self._answer(link, look, pb.Activity()), console.report_crash).try_start()

    def _watch(self, link: Link, sampler: Sampler) -> None:
        observer, stream = Observer(0, os.getpid(), link.session.welcome.report_after, time.monotonic()), 0
        asked = link.session.welcome.slow_window
        seconds, rate = pace_interval(asked, link.seat().world_size), spending.glances_per_second(asked)
        window = spending.Window(seconds, time.monotonic())
        while True:
            sampler.set_glances(rate)
            look = self._next_look(sampler, _SAMPLE_SECONDS)
            if link.closed.is_set:
                return
            if look and look.profile_seconds:
                look = self._profile(link, sampler, look)
            sampler.tick()
            message, now = sampler.sample(for_blame=bool(look and look.for_blame)), time.monotonic()
            for subject, error in message.get("stopped", {}).items():
                console.say(describe_stopped(subject, error))
            observer.hear(Sample.read(message, [], now), now)
            window.hear(observer.sample, now)
            if window.is_over(now):
                if pace := window.pace(0):
                    link.tell_seen(pb.Seen(paces=[pace]))
                window = spending.Window(seconds, now)
            observer.use(procfs.usage_of([os.getpid()] if observer.needs_usage(now) else []), now)
            if look:
                self._answer(link, look, observer.answer(now))
            if stream != link.stream_number:
                stream = link.stream_number
                observer.forget_told()
            if change := observer.change(now):
                link.tell_seen(pb.Seen(seats=[change]))

    def _next_look(self, sampler: Sampler, seconds: float) -> pb.Look | None:
        due = time.monotonic() + seconds
        while time.monotonic() < due:
            with contextlib.suppress(queue.Empty):
                return self._looks.get(timeout=sampler.glance(due) + 0.001)
        return None

    def _profile(self, link: Link, sampler: Sampler, look: pb.Look) -> pb.Look | None:
        """Another look cuts it short, and is returned."""
        sampler.set_glances(PROFILING)
        spots, end, other = Counter[Spot](), time.monotonic() + look.profile_seconds, None
        while (left := end - time.monotonic()) > 0 and not (other or link.closed.is_set):
            other = self._next_look(sampler, min(left, _SAMPLE_SECONDS))
            sampler.tick()
            spending.add(spots, Sample.read(sampler.sample(), [], end).glances)
        link.tell_seen(pb.Seen(request=look.request, seats=[pb.Activity(profile=spending.profile(spots))]))
        return other

    def _answer(self, link: Link, look: pb.Look, activity: pb.Activity) -> None:
        stack = stack_of(self._thread.ident or 0) if self._thread.is_alive() else []
        activity.where = stacks.where(stack)
        if not (look.brief and activity.wait.op):
            activity.stack, activity.more_stacks = stacks.describe(stack), stacks.describe_others(self._other_stacks())
        if look.with_locals:
            activity.scopes.extend(scopes.read(without_gc(of_threads, self._thread.ident or 0)))
        link.tell_seen(pb.Seen(request=look.request, seats=[activity]))

    def _other_stacks(self) -> list[tuple[str, list[Frame]]]:
        ours = [thread for thread in threading.enumerate() if isinstance(thread, Background)]
        known = {thread.ident for thread in (self._thread, *list(_process.groups.values()), *ours)}
        others = [stack_of(thread) for thread in without_gc(sys._current_frames).keys() - known]
        return [("Another thread", stack) for stack in others if any(is_users(frame[0]) for frame in stack)]
