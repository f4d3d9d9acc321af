"""What a probe sends, checked. It comes from the user's process, so any of it may be missing or wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import as_spans
from worker._common.text import cut, cut_middle, encodable
from worker._probe.waits import Frame

_T = TypeVar("_T")
WRONG_DATA = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_PATH_CHARS = 4096


class Spot(NamedTuple):
    """Where a glance has found the thread."""

    own: tuple[Frame, ...]
    """The user's own frames, innermost first."""
    leaf: Frame
    op: str
    """The wait that the stack shows, if any."""


@dataclass
class Sample:
    """What `Sampler.sample` gives, checked."""

    stack: list[Frame] = field(default_factory=list)
    threads: list[list[Frame]] = field(default_factory=list)
    wait: pb.Wait | None = None
    waited: float = 0
    still: float = 0
    standing: float = 0
    counts: dict[str, int] = field(default_factory=dict)
    glances: list[tuple[Spot, int]] = field(default_factory=list)
    gpu_waiting: float | None = None
    has_framework: bool = False
    is_leaving: bool = False
    raised: pb.Raised | None = None
    in_place: float = 0
    idle: float = 0
    wakes: int = 0
    counted_groups: list[str] = field(default_factory=list)
    counts_batches: bool = False
    lock_file: str = ""
    recorder_variable: str = ""
    shows_waits: bool = True
    """False if a reader that finds waits has stopped. That the sample has no wait then proves nothing."""

    @classmethod
    def read(cls, message: Mapping[str, Any], earlier_stack: list[Frame]) -> "Sample":
        """A value that is missing or wrong counts as not known, and the rest of the sample is kept."""

        def take(key: str, read: Callable[[Any], _T], unknown: _T) -> _T:
            try:
                return read(message[key])
            except WRONG_DATA:
                return unknown

        return cls(
            stack=take("stack", _stack, []) if "stack" in message else earlier_stack,
            threads=take("threads", lambda threads: [_stack(stack) for stack in threads], []),
            wait=take("wait", _wait, None),
            waited=take("wait", lambda wait: _seconds(wait["age"]), 0.0),
            still=take("still", _seconds, 0.0),
            standing=take("standing", _seconds, 0.0),
            counts=take("counts", _counts, {}),
            glances=take("glances", _glances, []),
            gpu_waiting=take("gpu_waiting", lambda share: min(_seconds(share), 1), None),
            has_framework=take("has_framework", bool, False),
            is_leaving=take("is_leaving", bool, False),
            raised=take("raised", read_raised, None),
            in_place=take("in_place", _seconds, 0.0),
            idle=take("idle", _seconds, 0.0),
            wakes=take("wakes", _count, 0),
            counted_groups=take("counted_groups", lambda names: [*map(_name, names[: limits.SEEN_GROUPS])], []),
            counts_batches=take("counts_batches", bool, False),
            lock_file=take("lock_file", lambda path: _name(path, _PATH_CHARS), ""),
            recorder_variable=take("recorder_variable", _name, ""),
            shows_waits="standing" in message and "still" in message,
        )


def describe_stopped(subject: str, error: str) -> str:
    """Words the notice that one of the probe's readers has stopped."""
    return f"the probe has stopped reading {_name(subject)}, after {_name(error)}. The job goes on"


def read_raised(raised: Mapping[str, Any] | None) -> pb.Raised | None:
    if not raised:
        return None
    return pb.Raised(
        cause=encodable(cut(raised["cause"], limits.CAUSE_CHARS)),
        traceback=encodable(cut_middle(raised.get("traceback", ""), limits.TRACEBACK_CHARS)),
        age=_seconds(raised["age"]),
        is_uncaught=bool(raised["is_uncaught"]),
    )


def _wait(wait: Mapping[str, Any]) -> pb.Wait:
    spans = as_spans(sorted(map(_count, wait.get("members") or ())))
    return pb.Wait(
        op=_name(wait["op"]),
        group=_name(wait.get("group", "")),
        members=[pb.Wait.Span(start=span.start, stop=span.stop, step=span.step) for span in spans],
        number=wait.get("number", 0),
        shape=_name(wait.get("shape", "")),
        peer=wait.get("peer"),
        sends_to=sorted(set(wait.get("sends_to", ()))),
        receives_from=sorted(set(wait.get("receives_from", ()))),
        is_on_gpu=bool(wait.get("is_on_gpu")),
        has_started=wait.get("has_started"),
    )


def _glances(rows: Sequence[Any]) -> list[tuple[Spot, int]]:
    return [
        (Spot(tuple(_stack(own)), _stack([leaf])[0], _name(op)), min(_count(count), 10**6))
        for count, own, leaf, op in rows
    ]


def _stack(frames: Sequence[Any]) -> list[Frame]:
    return [(_name(file, _PATH_CHARS), _count(line), _name(function)) for file, line, function in frames]


def _name(text: str, most: int = limits.NAME_BYTES) -> str:
    return encodable(text[:most]).replace("\0", "")


def _counts(counts: Mapping[str, int]) -> dict[str, int]:
    return {_name(name): _count(number) for name, number in list(counts.items())[: limits.SEEN_GROUPS]}


def _count(number: int) -> int:
    if not 0 <= number < 2**63:
        raise ValueError(number)
    return int(number)


def _seconds(number: float | None) -> float:
    """A time that cannot be true, such as infinity, counts as none. A long one could have the rank killed."""
    return float(number) if number is not None and 0 <= number < 1e9 else 0.0
