"""What a probe sends, checked. It comes from the user's process, so any of it may be missing or wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import stacks
from worker._common.ranks import as_spans
from worker._common.text import cut, cut_middle, encodable
from worker._probe.waits import Frame, find_wait
from worker._watch import scopes
from worker._watch.state import NOT_KNOWN, RecordedCall, Sign, Wait

_T = TypeVar("_T")
WRONG_DATA = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_PATH_CHARS = 4096
_AGES = {
    Sign.ADVANCED: "still",
    Sign.NEW_STACK: "in_place",
    Sign.LOOP: "turned",
    Sign.SPIN: "idle",
    Sign.RAN: "standing",
}


class Spot(NamedTuple):
    """Where a glance has found the thread."""

    own: tuple[Frame, ...]
    """The user's own frames, innermost first."""
    leaf: Frame
    op: str
    """The wait that the stack shows, if any."""


@dataclass
class Sample:
    """What `Sampler.sample` gives, checked, and with times in place of ages."""

    stack: list[Frame] = field(default_factory=list)
    threads: list[list[Frame]] = field(default_factory=list)
    wait: Wait | None = None
    caller: list[Frame] = field(default_factory=list)
    """The frames that called the operation that it waits for, where it has gone on since."""
    last: dict[Sign, float] = field(default_factory=lambda: dict.fromkeys(_AGES, NOT_KNOWN))
    woke_at: float = NOT_KNOWN
    counts: dict[str, int] = field(default_factory=dict)
    counted_groups: tuple[str, ...] = ()
    counts_batches: bool = False
    calls: tuple[RecordedCall, ...] = ()
    glances: list[tuple[Spot, int]] = field(default_factory=list)
    gpu_waiting: float | None = None
    has_framework: bool = False
    is_leaving: bool = False
    raised: pb.Raised | None = None
    lock_file: str = ""
    recorder_variable: str = ""
    is_readable: bool = False
    """False if a reader that finds waits has stopped. That the sample has no wait then proves nothing."""

    @property
    def raised_at(self) -> list[Frame]:
        """The stack of the exception that has ended the script."""
        return stacks.of_traceback(self.raised.traceback) if self.raised and self.raised.is_uncaught else []

    @classmethod
    def unknown(cls, now: float) -> "Sample":
        """Of a process that nothing can see into. It has not been seen to advance since `now`."""
        return cls(last=dict.fromkeys(_AGES, NOT_KNOWN) | {Sign.ADVANCED: now})

    @classmethod
    def standing(cls, stack: list[Frame], since: float) -> "Sample":
        wait = Wait(op, since) if (op := find_wait(stack)[1]) else None
        return cls(stack, wait=wait, last=dict.fromkeys(_AGES, since), woke_at=since, is_readable=True)

    @classmethod
    def read(cls, message: Mapping[str, Any], earlier_stack: list[Frame], now: float) -> "Sample":
        """A value that is missing or wrong counts as not known, and the rest of the sample is kept."""

        def take(key: str, read: Callable[[Any], _T], unknown: _T) -> _T:
            try:
                return read(message[key]) if key in message else unknown
            except WRONG_DATA:
                return unknown

        return cls(
            stack=take("stack", _stack, []) if "stack" in message else earlier_stack,
            threads=take("threads", lambda threads: [_stack(stack) for stack in threads], []),
            wait=take("wait", lambda wait: _wait(wait, now), None),
            caller=take("wait", lambda wait: _stack(wait["caller"]), []),
            last={sign: now - take(key, _seconds, 0.0) for sign, key in _AGES.items()},
            woke_at=now - take("asleep", _seconds, 0.0),
            counts=take("counts", _counts, {}),
            counted_groups=take("counted_groups", lambda names: tuple(map(_name, names[: limits.SEEN_GROUPS])), ()),
            counts_batches=take("counts_batches", bool, False),
            calls=take("calls", lambda calls: tuple(map(_call, calls[: limits.SEEN_GROUPS])), ()),
            glances=take("glances", _glances, []),
            gpu_waiting=take("gpu_waiting", lambda share: min(_seconds(share), 1), None),
            has_framework=take("has_framework", bool, False),
            is_leaving=take("is_leaving", bool, False),
            raised=take("raised", read_raised, None),
            lock_file=take("lock_file", lambda path: _name(path, _PATH_CHARS), ""),
            recorder_variable=take("recorder_variable", _name, ""),
            is_readable="standing" in message and "still" in message,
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
        clues=scopes.clues(scopes.read([raised.get("locals", [])])),
    )


def _wait(wait: Mapping[str, Any], now: float) -> Wait:
    op, group, number, shape = _call(wait)
    sends_to, receives_from = (_ranks(wait.get(key, ())) for key in ("sends_to", "receives_from"))
    if wait.get("peer") is not None:
        peer = _ranks([wait["peer"]])
        sends_to, receives_from = (peer, ()) if op.startswith("send") else ((), peer)
    members = tuple(as_spans(_ranks(wait.get("members") or ())))
    has_started = None if wait.get("has_started") is None else bool(wait["has_started"])
    since, is_on_gpu = now - _seconds(wait.get("age")), bool(wait.get("is_on_gpu"))
    return Wait(op, since, group, members, number, shape, sends_to, receives_from, is_on_gpu, has_started)


def _call(call: Mapping[str, Any]) -> RecordedCall:
    group, shape = _name(call.get("group", "")), _name(call.get("shape", ""))
    return RecordedCall(_name(call["op"]), group, _count(call.get("number", 0)), shape)


def _ranks(ranks: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted({_count(rank, 2**31) for rank in ranks}))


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


def _count(number: int, limit: int = 2**63) -> int:
    if not 0 <= number < limit:
        raise ValueError(number)
    return int(number)


def _seconds(number: float | None) -> float:
    """A time that cannot be true, such as infinity, counts as none. A long one could have the rank killed."""
    return float(number) if number is not None and 0 <= number < 1e9 else 0.0
