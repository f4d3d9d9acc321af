"""Adds one seat's glances up: to a Pace for each window, and to a profile. Both read source files, and so may block."""

import linecache
import math
import os
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import stacks
from worker._common.text import cut, encodable
from worker._probe.waits import COMPUTING_OPS, Frame, is_users, loaders_wait
from worker._watch.samples import Sample, Spot
from worker._watch.state import Sign

_GLANCES_PER_WINDOW = 600  # A share is then known to two hundredths.
_SLICES = 6
_MOST_SPOTS = 2000
_ALL_ON_ONE_LINE = 0.9
# A native call has no frame of its own, so only the line that makes it can tell what it is.
_EXCHANGE = re.compile(
    r"\.(?:[Aa]ll_?(?:reduce|gather|toall)|[Bb]arrier|[Bb]cast|[Ss]endrecv|Recv|Send|Reduce|Gather|Scatter|Wait)\w*\("
)
# These may work as well as wait. Tensors and sockets have methods with the names of mpi4py's plainer calls.
_SYNC = re.compile(
    r"(?:backward|synchronize|block_until_ready|\.item|\.tolist|\.cpu|\.numpy)\(|float\(\w*loss"
    r"|\.(?:wait(?:all|any|some)?|gather|scatter|reduce|recv|s?send|[Pp]robe|Ssend|[Ss]can|Fence)\("
)
_TRANSFER = re.compile(r"(?i)send|recv|pipelining")
_COMMUNICATING = ("/torch/", "/jax/", "/mpi4py/")


def glances_per_second(window: float) -> int:
    return min(max(math.ceil(_GLANCES_PER_WINDOW / window), 10), 100) if 0 < window < math.inf else 0


class Window:
    """It is kept in slices, so that one long wait, as for a checkpoint, does not colour all of it."""

    def __init__(self, seconds: float, now: float) -> None:
        self._seconds = seconds
        self._start = now
        self._slices = [Counter[Spot]() for _ in range(_SLICES)]
        self._gpu_waits: list[float] = []
        self._longest_still = 0.0
        self._sample = Sample()

    def is_over(self, now: float) -> bool:
        return now >= self._start + self._seconds

    def hear(self, sample: Sample, now: float) -> None:
        self._sample, self._longest_still = sample, max(self._longest_still, now - sample.last[Sign.ADVANCED])
        add(self._slices[min(int((now - self._start) / self._seconds * _SLICES), _SLICES - 1)], sample.glances)
        if sample.gpu_waiting is not None:
            self._gpu_waits.append(sample.gpu_waiting)

    def pace(self, seat: int) -> pb.Pace | None:
        spots = sum(self._slices, Counter[Spot]())
        if not (total := spots.total()):
            return None
        waits = {spot for spot in spots if _may_wait(spot)}
        exchanges = [spot for spot in waits if _is_exchange(spot)]
        # A known op speaks for itself: our own barrier waits in a socket's `recv`, and is no stage of a pipeline.
        transfers = [spot for spot in waits if _TRANSFER.search(spot.op or f"{spot.leaf[0]} {_source(spot.leaf)}")]
        shares = [sum(one[spot] for spot in waits) / one.total() for one in self._slices if one]
        has_counts = any(self._sample.counts.values())
        return pb.Pace(
            seat=seat,
            glances=total,
            waiting=statistics.median_low(shares),
            gpu_waiting=statistics.mean(self._gpu_waits) if self._gpu_waits else None,
            places=_places(spots, waits),
            communicates=has_counts or bool(exchanges),
            has_advanced=has_counts and self._longest_still < self._seconds / 2,
            is_pipelined=sum(map(spots.__getitem__, transfers)) > sum(map(spots.__getitem__, waits)) / 2,
            is_on_gpu=bool(self._sample.counted_groups),
        )


def add(spots: Counter[Spot], glances: Iterable[tuple[Spot, int]]) -> None:
    for spot, count in glances:
        if spot in spots or len(spots) < _MOST_SPOTS:
            spots[spot] += count


def workers_line(workers: Sequence[Sample]) -> tuple[Frame, ...]:
    """The user's line at which most of them are, if any is at one."""
    lines = Counter(
        frame for one in workers if (frame := next((f for f in stacks.own_part(one.stack) if is_users(f[0])), None))
    )
    return tuple(frame for frame, _ in lines.most_common(1))


def into_loader(glances: Iterable[tuple[Spot, int]], workers: Sequence[Sample]) -> list[tuple[Spot, int]]:
    """Time that is spent waiting for a DataLoader goes to the line at which most of its workers are."""
    line = workers_line(workers)
    return [
        (spot._replace(own=line + spot.own) if loaders_wait([spot.leaf]) else spot, count) for spot, count in glances
    ]


def profile(spots: Counter[Spot]) -> list[pb.Glances]:
    """Past the limit, stacks lose their leaves and then their callers, so that the user's lines still add up."""
    for simplify in (lambda spot: spot, _without_leaf, lambda spot: _without_leaf(spot)._replace(own=spot.own[:1])):
        merged = Counter[tuple[Spot, bool]]()
        for spot, count in spots.items():
            merged[simplify(spot), _may_wait(spot)] += count
        if len(merged) <= limits.PROFILE_STACKS:
            break
    return [
        pb.Glances(
            count=count,
            stack="\n".join(stacks.where([frame]) for frame in spot.own or [spot.leaf]),
            leaf=_name(spot.leaf) if spot.own and spot.leaf != spot.own[0] else "",
            source=encodable(cut(_source(_line_of(spot)), 200)),
            may_wait=may_wait,
        )
        for (spot, may_wait), count in merged.most_common(limits.PROFILE_STACKS)
    ]


def _places(spots: Counter[Spot], waits: set[Spot]) -> list[pb.Pace.Place]:
    """Where one line such as `trainer.train()` takes all the time, the library's own lines say more."""
    by_line = Counter[Frame]()
    for spot, count in spots.items():
        by_line[_line_of(spot)] += count
    goes_deeper = max(by_line.values()) > _ALL_ON_ONE_LINE * spots.total()
    places = Counter[tuple[Sequence[Frame], bool]]()
    for spot, count in spots.items():
        line = _line_of(spot)
        shows_leaf = spot.leaf != line and (goes_deeper or loaders_wait([spot.leaf]))
        places[(line, spot.leaf) if shows_leaf else (line,), spot in waits] += count
    return [
        pb.Pace.Place(
            where=", within ".join(map(_name, frames)),
            line=_digest(frames[0], frames[0][1]),
            function=_digest(frames[0], 0),
            share=count / spots.total(),
            may_wait=may_wait,
        )
        for (frames, may_wait), count in places.most_common(limits.PACE_PLACES)
    ]


def _may_wait(spot: Spot) -> bool:
    file = spot.leaf[0]
    is_readable = is_users(file) or any(mark in file for mark in _COMMUNICATING)
    return bool(spot.op) or (is_readable and (_is_exchange(spot) or bool(_SYNC.search(_source(spot.leaf)))))


def _is_exchange(spot: Spot) -> bool:
    return spot.op not in ("", *COMPUTING_OPS) or bool(_EXCHANGE.search(_source(spot.leaf)))


def _name(frame: Frame) -> str:
    return "a DataLoader" if loaders_wait([frame]) else stacks.where([frame])


def _line_of(spot: Spot) -> Frame:
    return spot.own[0] if spot.own else spot.leaf


def _without_leaf(spot: Spot) -> Spot:
    return spot._replace(leaf=_line_of(spot), op="")


def _source(frame: Frame) -> str:
    file, line, _ = frame
    return linecache.getline(file, line).strip() if file in linecache.cache or os.path.isfile(file) else ""


def _digest(frame: Frame, line: int) -> int:
    """Hosts may keep the same code in different folders."""
    return zlib.crc32(f"{os.path.basename(frame[0])}:{line}:{frame[2]}".encode())
