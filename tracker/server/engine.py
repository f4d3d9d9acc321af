"""Drives the core: gives it the time, has its changes journalled, and only then sends and tells. It does no I/O."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tracker.core import recovery
from tracker.core.model.events import Changes, Dropped, Event, Joined, Paused, Stop, Tick
from tracker.core.model.notices import Notice
from tracker.core.model.rules import Rules
from tracker.state.journal import Writes
from tracker_proto.v1 import tracker_pb2 as pb

TICK_SECONDS = 0.05
_LONGEST_STEP = 0.5  # For any longer gap between two events, this process was not running.
_TERM_PREFIX = "term/"
_BEHIND = (
    "because the tracker's journal is behind what the workers were told. It has lost changes, as when its files are "
    "cut short or restored from a copy, so going on could give wrong results"
)


class Recipient(Protocol):
    join: pb.Join

    def deliver(self, message: pb.Down, data: bytes) -> None:
        """`data` is `message`, serialised once for all its recipients."""

    def hang_up(self) -> None: ...


class Driver(Protocol):
    """What the engine needs of its surroundings."""

    def now(self) -> float:
        """Seconds since 1970, on a clock that never jumps."""

    def leads(self) -> bool:
        """Whether it is still sure that no other tracker has taken over."""

    def request_commit(self) -> None:
        """Soon, call `begin_commit`, store its writes, and call `end_commit`. One commit at a time."""

    def notify(self, notice: Notice) -> None: ...


@dataclass(slots=True)
class _Withheld:
    """Effects that wait until their changes are committed."""

    sends: list[tuple[list[Recipient], pb.Down]] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)


class Engine:
    def __init__(self, rules: Rules, records: Mapping[str, bytes] | None, term: int, driver: Driver) -> None:
        """`records` is None without a journal. `term` is a random number for this time in charge of the job."""
        self._driver = driver
        self._read_at = driver.now()
        self.job = recovery.restore(rules, records, self._read_at)
        self.recipients: dict[str, Recipient] = {}
        self._journalled = records is not None
        self._held, self._committing = _Withheld(), _Withheld()
        self._commit_is_due = False
        earlier = map(pb.CommitId.FromString, recovery.under(_TERM_PREFIX, records or {}).values())
        self._commit = pb.CommitId(term=term)
        self._commits = {commit.term: commit for commit in (*earlier, self._commit)}
        self._stamp = b""

    def handle(self, event: Event) -> None:
        self._handle(event, self._now())

    def connect(self, recipient: Recipient, origin: str) -> bool:
        """False for a stream that a newer one of the same member has overtaken."""
        join, now = recipient.join, self._now()
        if earlier := self.recipients.get(join.incarnation):
            if earlier.join.attempt > join.attempt:
                return False
            earlier.hang_up()
        self._handle(Tick(), now)  # What was due before this stream opened must not reach it ahead of its assignment.
        if self._journalled and join.commit.number > self._commits.get(join.commit.term, pb.CommitId()).number:
            self._handle(Stop(_BEHIND), now)
        self.recipients[join.incarnation] = recipient
        self._handle(Joined(join, origin), now)
        return True

    def disconnect(self, recipient: Recipient, *, is_drop: bool = True) -> None:
        if self.recipients.get(member_id := recipient.join.incarnation) is recipient:
            del self.recipients[member_id]
            if is_drop:
                self.handle(Dropped(member_id))

    def save(self, key: str, encode: Callable[[], bytes]) -> None:
        """For a record of the server's own."""
        if self._journalled:
            self._held.changes[key] = encode
            self.handle(Tick())

    def begin_commit(self) -> Writes:
        """Whatever happens during one commit joins the next."""
        self._committing, self._held = self._held, _Withheld()
        writes = {key: encode() if encode else None for key, encode in self._committing.changes.items()}
        if writes:
            self._commit.number += 1
            writes[f"{_TERM_PREFIX}{self._commit.term:x}"] = self._commit.SerializeToString()
        return writes

    def end_commit(self) -> None:
        held, self._committing = self._committing, _Withheld()
        if held.changes:
            self._stamp = pb.Down(commit=self._commit).SerializeToString()
        self._perform(held)
        self._commit_is_due = False
        self._release()

    def stop_journalling(self) -> None:
        """Once the job's ending is stored, nothing more is promised, so nothing more need wait."""
        self._journalled = False
        self.end_commit()

    def _now(self) -> float:
        earlier, self._read_at = self._read_at, self._driver.now()
        if (gap := self._read_at - earlier) > _LONGEST_STEP:
            self._handle(Paused(gap - TICK_SECONDS), self._read_at)
        return self._read_at

    def _handle(self, event: Event, now: float) -> None:
        effects, held = self.job.handle(event, now), self._held
        for send in effects.sends:
            # Addressed now: a stream that opens during the commit must start from its own assignment.
            held.sends.append(([*filter(None, map(self.recipients.get, send.members))], send.message))
        held.notices += effects.notices
        held.changes |= effects.changes
        self._release()

    def _release(self) -> None:
        held = self._held
        if self._commit_is_due:
            return
        if self._journalled and (held.changes or not self._driver.leads()):
            self._commit_is_due = True
            self._driver.request_commit()
        elif held.sends or held.notices:
            self._held = _Withheld()
            self._perform(held)

    def _perform(self, held: _Withheld) -> None:
        for recipients, message in held.sends:
            data = message.SerializeToString() + self._stamp  # Concatenated messages parse as one.
            for recipient in recipients:
                recipient.deliver(message, data)
        for notice in held.notices:
            self._driver.notify(notice)
