"""Samples a worker's main thread and tells the tracker what it does, where there is no launcher to do so."""

import contextlib
import os
import queue
import threading
import time
from collections import Counter

from tracker_proto.limits import pace_interval
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._common import console, procfs
from worker._common.threads import Background
from worker._looks import answer_look
from worker._probe.channel import PROFILING
from worker._probe.sampler import Sampler
from worker._watch import spending
from worker._watch.observer import Observer
from worker._watch.samples import Sample, Spot, describe_stopped

_SAMPLE_SECONDS = 1.0
_samplers: dict[int, Sampler] = {}  # One for each process, by its id.


class SelfWatcher:
    def __init__(self, link: Link) -> None:
        """Watches until the link closes."""
        self.looks: queue.SimpleQueue[pb.Look] = queue.SimpleQueue()
        """Those that it is to answer."""
        self._link = link
        self._sampler = _samplers.get(os.getpid()) or _samplers.setdefault(os.getpid(), Sampler())
        self._thread = threading.current_thread()
        Background("watch", self._watch, console.report_crash).try_start()

    def _watch(self) -> None:
        link, sampler = self._link, self._sampler
        observer, stream = Observer(0, os.getpid(), link.session.welcome.report_after, time.monotonic()), 0
        asked = link.session.welcome.slow_window
        seconds, rate = pace_interval(asked, link.seat().world_size), spending.glances_per_second(asked)
        window = spending.Window(seconds, time.monotonic())
        while True:
            sampler.set_glances(rate)
            look = self._next_look(_SAMPLE_SECONDS)
            if link.closed.is_set:
                return
            if look and look.profile_seconds:
                look = self._profile(look)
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
                answer_look(link, self._thread, look, observer.answer(now))
            if stream != link.stream_number:
                stream = link.stream_number
                observer.forget_told()
            if change := observer.change(now):
                link.tell_seen(pb.Seen(seats=[change]))

    def _next_look(self, seconds: float) -> pb.Look | None:
        due = time.monotonic() + seconds
        while time.monotonic() < due:
            with contextlib.suppress(queue.Empty):
                return self.looks.get(timeout=self._sampler.glance(due) + 0.001)
        return None

    def _profile(self, look: pb.Look) -> pb.Look | None:
        """Another look cuts it short, and is returned."""
        link, sampler = self._link, self._sampler
        sampler.set_glances(PROFILING)
        spots, end, other = Counter[Spot](), time.monotonic() + look.profile_seconds, None
        while (left := end - time.monotonic()) > 0 and not (other or link.closed.is_set):
            other = self._next_look(min(left, _SAMPLE_SECONDS))
            sampler.tick()
            spending.add(spots, Sample.read(sampler.sample(), [], end).glances)
        link.tell_seen(pb.Seen(request=look.request, seats=[pb.Activity(profile=spending.profile(spots))]))
        return other
