"""The built-in ops. An op is a frozen dataclass that takes a record and returns it, a changed one, or None."""

import hashlib
import json
import math
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tracker.logs.patterns import Pattern
from tracker.logs.record import Record
from tracker_proto import limits
from worker._common.ranks import name_ranks
from worker._common.text import LEVEL_NUMBERS, LEVELS, cut

Transform = Callable[[Record], Record | None]
REDACTED = "[redacted]"
REDACTED_WHOLE = f"{REDACTED} (all of it, because the pattern took too long)"


@dataclass(frozen=True)
class Op:
    """A base for ops. One that remembers earlier records overrides `start` in place of `__call__`."""

    def __call__(self, record: Record) -> Record | None:
        raise NotImplementedError

    def start(self) -> Transform:
        """Called once for each stream of records."""
        return self


def _require(holds: bool, op: str, what: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{op} takes {what}, not {value!r}")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


@dataclass(frozen=True)
class Level(Op):
    """Keeps records at this level or above."""

    name: str

    def __post_init__(self) -> None:
        _require(str(self.name).lower() in LEVEL_NUMBERS, "level", f"one of {', '.join(LEVELS)}", self.name)

    def __call__(self, record: Record) -> Record | None:
        return record if LEVEL_NUMBERS[record.level] >= LEVEL_NUMBERS[self.name.lower()] else None


@dataclass(frozen=True, init=False)
class Ranks(Op):
    """Keeps the records of these ranks."""

    ranks: tuple[int, ...]

    def __init__(self, *chosen: int, ranks: tuple[int, ...] = ()) -> None:
        given = (*chosen, ranks)
        flat = tuple(rank for part in given for rank in (part if isinstance(part, list | tuple) else [part]))
        _require(bool(flat) and all(type(r) is int and r >= 0 for r in flat), "ranks", "one or more ranks", flat)
        object.__setattr__(self, "ranks", flat)

    def __call__(self, record: Record) -> Record | None:
        return record if record.rank in self.ranks else None


@dataclass(frozen=True)
class _Matching(Op):
    pattern: str
    _regex: Pattern = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        name = type(self).__name__.lower()
        _require(isinstance(self.pattern, str), name, "a pattern in quotes", self.pattern)
        try:
            object.__setattr__(self, "_regex", Pattern(self.pattern))
        except re.error as error:
            raise ValueError(f"{name} takes a regular expression, and {self.pattern!r} is not one: {error}") from None


@dataclass(frozen=True)
class Grep(_Matching):
    """Keeps records whose message matches."""

    def __call__(self, record: Record) -> Record | None:
        return record if self._regex.is_in(record.message) else None


@dataclass(frozen=True)
class Drop(_Matching):
    """Drops records whose message matches."""

    def __call__(self, record: Record) -> Record | None:
        return None if self._regex.is_in(record.message) else record


@dataclass(frozen=True)
class Redact(_Matching):
    """Hides matches in the message, and in the fields' names and values."""

    def __call__(self, record: Record) -> Record | None:
        message = self.hide(record.message)
        if not record.fields and message == record.message:
            return record
        return replace(record, message=message, fields=self._hide_within(record.fields))

    def hide(self, text: str) -> str:
        try:
            return self._regex.replace(text, REDACTED)
        except TimeoutError:  # Any part of it could be the secret.
            return REDACTED_WHOLE

    def _hide_within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.hide(str(key)): self._hide_within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide_within(item) for item in value]
        text = value if isinstance(value, str) else repr(value)
        return value if (hidden := self.hide(text)) == text else hidden


@dataclass(frozen=True)
class Truncate(Op):
    """Cuts longer messages, and says how much it cut."""

    length: int

    def __post_init__(self) -> None:
        _require(type(self.length) is int and self.length >= 0, "truncate", "a number of characters", self.length)

    def __call__(self, record: Record) -> Record | None:
        if len(record.message) <= self.length:
            return record
        return replace(record, message=cut(record.message, self.length))


@dataclass(frozen=True)
class Sample(Op):
    """Keeps this share of records. The choice depends only on the seed, the rank and `seq`."""

    rate: float
    seed: int = 0

    def __post_init__(self) -> None:
        _require(_is_number(self.rate) and 0 <= self.rate <= 1, "sample", "a rate from 0 to 1", self.rate)
        _require(type(self.seed) is int, "sample", "a whole number as seed", self.seed)

    def __call__(self, record: Record) -> Record | None:
        digest = hashlib.blake2b(f"{self.seed}/{record.rank}/{record.seq}".encode(), digest_size=6).digest()
        return record if int.from_bytes(digest, "big") < self.rate * 2**48 else None


@dataclass(frozen=True)
class RateLimit(Op):
    """Keeps at most this many records a second from each rank. The next one kept counts the rest as `suppressed`."""

    per_second: float

    def __post_init__(self) -> None:
        _require(_is_number(self.per_second) and self.per_second > 0, "rate_limit", "a rate above 0", self.per_second)

    def start(self) -> Transform:
        burst = max(self.per_second, 1)
        buckets: dict[int, tuple[float, float, int]] = {}

        def step(record: Record) -> Record | None:
            at, allowance, suppressed = buckets.get(record.rank, (record.time, burst, 0))
            allowance = min(burst, allowance + max(record.time - at, 0) * self.per_second)
            if allowance < 1:
                buckets[record.rank] = record.time, allowance, suppressed + 1
                return None
            buckets[record.rank] = record.time, allowance - 1, 0
            return replace(record, fields={**record.fields, "suppressed": suppressed}) if suppressed else record

        return step


@dataclass(frozen=True)
class Dedupe(Op):
    """Holds each line this long, and folds its repeats into it as `count` and `ranks`."""

    seconds: float

    def __post_init__(self) -> None:
        _require(_is_number(self.seconds) and 0 <= self.seconds < math.inf, "dedupe", "seconds", self.seconds)

    def start(self) -> "Deduper":
        return Deduper(self.seconds)


@dataclass(slots=True)
class _Fold:
    first: Record
    due: float
    ranks: set[int]
    count: int = 0


class Deduper:
    """A running `dedupe`: the one step that gives records back later."""

    def __init__(self, seconds: float) -> None:
        self.now = 0.0
        self._seconds = seconds
        self._held: OrderedDict[tuple[str, str, str], _Fold] = OrderedDict()
        self._chars = 0

    def __call__(self, record: Record) -> None:
        key = record.level, record.message, json.dumps(record.fields, default=repr) if record.fields else ""
        if key not in self._held:
            self._held[key] = _Fold(record, self.now + self._seconds, set())
            self._chars += sum(map(len, key))
        fold = self._held[key]
        fold.ranks.add(record.rank)
        fold.count += 1

    def release(self) -> list[Record]:
        records = []
        while self._held and (self._overfull() or next(iter(self._held.values())).due <= self.now):
            key, fold = self._held.popitem(last=False)
            self._chars -= sum(map(len, key))
            counted = {**fold.first.fields, "count": fold.count, "ranks": name_ranks(fold.ranks).partition(" ")[2]}
            records.append(replace(fold.first, fields=counted) if fold.count > 1 else fold.first)
        return records

    def _overfull(self) -> bool:
        return len(self._held) > limits.LOG_HELD_LINES or self._chars > limits.LOG_QUEUE_CHARS
