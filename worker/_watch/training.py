"""What one seat's probe says of its training, checked, and added up for each window. It has no I/O."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import Message

from tracker_proto import limits
from tracker_proto.v1.training_pb2 import Training
from worker._common import stacks
from worker._common.text import cut, encodable
from worker._probe.waits import Frame
from worker._watch.samples import WRONG_DATA, Sample
from worker._watch.spending import workers_line

SHORTEST_SECONDS = 10.0
"""A job that ends sooner, and within its first window, has wasted nothing worth a word."""
_FEWEST_GLANCES = 100
_MOST_ITEMS = 64
_PLACES = ("where", "called_at")


class Sight(NamedTuple):
    """Of one seat, just now."""

    seat: int
    message: Mapping[str, Any]
    """The latest from its script's probe."""
    stack: Sequence[Frame]
    workers: Sequence[Sample]
    pids: Sequence[int]


class AllocatorReading(NamedTuple):
    """What torch's allocator has on the GPU, just after a step."""

    allocated: int
    peak: int
    reserved: int


class _Loading(NamedTuple):
    """The probe's glances so far, and those of them that found it waiting for a DataLoader."""

    glances: int = 0
    waiting: int = 0


class SeatTraining:
    def __init__(self, seat: int, window: float) -> None:
        self.memory: AllocatorReading | None = None
        self._seat = seat
        self._window = window
        self._facts = Training()
        self._began = 0.0
        """When it began to train, or to wait for its peers."""
        self._is_told = self._is_stale = False
        self._loader, self._loading = Training.Loader(), _Loading()
        self._open_window(0)

    def hear(self, sight: Sight, now: float) -> None:
        """A message that is wrong in any part is dropped whole, since a part that is missing may be what excuses it."""
        message = sight.message
        try:
            facts, told = Training(seat=self._seat), message.get("training") or {}
            _fill(facts, {key: value for key, value in told.items() if key != "loader"})
            if "meeting" in message:
                _fill(facts.meeting, {**message["meeting"], "where": sight.stack})
            memory = AllocatorReading(*map(int, told["memory"])) if "memory" in told else None
            self._hear_loader(told.get("loader", {}), sight.workers)
        except WRONG_DATA:
            return
        if _phase(facts) != _phase(self._facts):  # What the tracker was told of the last one no longer holds.
            self._began, self._is_stale = now, self._is_told
            self._open_window(now)
        self._facts, self.memory = facts, memory

    def hear_gpu(self, busy: float) -> None:
        self._gpu_busy.append(busy)

    def news(self, now: float, is_ending: bool) -> Training | None:
        is_stale, self._is_stale = self._is_stale, False
        if not (any(_phase(self._facts)) and (is_ending or now >= self._opened_at + self._window)):
            return Training(seat=self._seat) if is_stale else None
        facts = Training()
        facts.CopyFrom(self._facts)
        if facts.HasField("meeting"):
            facts.meeting.seconds = now - self._began
        if now - self._opened_at >= min(self._window, SHORTEST_SECONDS):
            self._add_waits(facts.loader)
        self._is_told = True
        self._open_window(now)
        return facts

    def _open_window(self, now: float) -> None:
        self._opened_at, self._loading_before = now, self._loading
        self._lines = Counter[str]()
        self._gpu_busy: list[float] = []

    def _hear_loader(self, loader: Mapping[str, Any], workers: Sequence[Sample]) -> None:
        loading, named = _Loading(int(loader.get("glances", 0)), int(loader.get("loading", 0))), Training.Loader()
        _fill(named, {key: loader.get(key) for key in ("where", "dataset", "workers")})
        if loading.waiting > self._loading.waiting:
            lines = [*loader["lines"][:_MOST_ITEMS], *(workers_line(workers) if named.workers else ())]
            self._lines.update(_where([line]) for line in lines)
        self._loader, self._loading = named, loading

    def _add_waits(self, loader: Training.Loader) -> None:
        glances = self._loading.glances - self._loading_before.glances
        waiting = self._loading.waiting - self._loading_before.waiting
        if glances >= _FEWEST_GLANCES and waiting > 0:
            loader.CopyFrom(self._loader)
            loader.share = min(waiting / glances, 1)
            loader.where = next((line for line, _ in self._lines.most_common(1)), loader.where)
            if self._gpu_busy:
                loader.gpu_busy = statistics.fmean(self._gpu_busy)


def _phase(facts: Training) -> tuple[bool, bool]:
    return facts.HasField("meeting"), facts.steps > 0


def _fill(message: Message, values: Mapping[str, Any]) -> None:
    """The probe's keys are the message's fields, and protobuf checks their types and ranges."""
    for name, value in values.items():
        if value is None or not (field := message.DESCRIPTOR.fields_by_name.get(name)):
            continue
        if name in _PLACES:
            setattr(message, name, _where(value if isinstance(value[0], list | tuple) else [value]))
        elif isinstance(value, dict):
            _fill(getattr(message, name), value)
        elif not isinstance(value, list):
            setattr(message, name, _plain(value))
        elif field.message_type:
            for item in value[:_MOST_ITEMS]:
                _fill(getattr(message, name).add(), item)
        else:
            getattr(message, name).extend(map(_plain, value[:_MOST_ITEMS]))


def _where(stack: Sequence[Any]) -> str:
    return stacks.where([(str(file), int(line), str(function)) for file, line, function in stack])


def _plain(value: Any) -> Any:
    return encodable(cut(value, limits.NAME_BYTES)) if isinstance(value, str) else value
