"""What one receiver has yet to hear, and when. It has no I/O and no clock.

Each kind of event has a rate limit of its own, so that a storm of warnings cannot hold back the first stall. A message
accounts for every event before its own, so the last message that a person reads is never out of date.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tracker.records.events import Event
from tracker_proto import limits

GATHER_SECONDS = 0.1  # What the tracker does about a failure follows it within this time.
_PROMPT_MESSAGES = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 1800.0
_CALM_SECONDS = 3600.0
_RESPONSES = ("excluded", "restarting", "requeued", "ended")


@dataclass(frozen=True)
class News:
    """What one message tells."""

    event: Event
    responses: Sequence[Event] = ()
    """What the tracker did about it."""
    cause: Event | None = None
    """For the job's end, the failure from which it has not recovered."""
    folded: Mapping[str, int] = field(default_factory=dict)
    """Counts the earlier events that get no message of their own."""
    latest_folded: Sequence[Event] = ()
    """The latest of each of their kinds."""

    def map(self, change: Callable[[Event], Event]) -> "News":
        responses, latest = tuple(map(change, self.responses)), tuple(map(change, self.latest_folded))
        return News(change(self.event), responses, self.cause and change(self.cause), self.folded, latest)


class _Entry(NamedTuple):
    number: int
    came_at: float
    event: Event
    responses: list[Event]
    cause: Event | None


@dataclass
class _RateLimit:
    sent: int = 0
    sent_at: float = -math.inf
    heard_at: float = -math.inf

    @property
    def is_stormy(self) -> bool:
        return self.sent >= _PROMPT_MESSAGES

    @property
    def due_at(self) -> float:
        if not self.is_stormy:
            return -math.inf
        return self.sent_at + min(_FIRST_PAUSE * 2.0 ** min(self.sent - _PROMPT_MESSAGES, 16), _LONGEST_PAUSE)


class Backlog:
    def __init__(self, wanted: frozenset[str]) -> None:
        self._wanted = wanted
        self._waiting: list[_Entry] = []
        self._untold: Counter[str] = Counter()  # Those that have found no room, or could not be delivered.
        self._rate_limits: dict[str, _RateLimit] = {}
        self._numbers = 0
        self._open_failure: _Entry | None = None  # Until the tracker has said what it does about it.
        self._unhealed: Event | None = None  # Until a group has formed again.
        self._taken: tuple[int, News] | None = None

    @property
    def due_at(self) -> float:
        return min(map(self._due_at, self._waiting), default=math.inf)

    @property
    def has_newer(self) -> bool:
        """Whether an event waits that the message under way does not account for."""
        return bool(self._taken and self._waiting and self._waiting[-1].number > self._taken[0])

    def add(self, event: Event, now: float) -> None:
        """It takes every event, because one that is not wanted may still be the response to one that is."""
        kind, failure = event["event"], self._open_failure
        self._numbers += 1
        entry = _Entry(self._numbers, now, event, [], self._unhealed if kind == "ended" else None)
        if kind in ("failure", "formed"):
            self._unhealed = event if kind == "failure" else None
        if failure and kind in _RESPONSES:
            failure.responses.append(event)
        if kind in ("failure", "restarting"):
            self._open_failure = entry if kind == "failure" else None
        if kind not in self._wanted:
            return
        rate = self._rate_limits.setdefault(kind, _RateLimit())
        if now - rate.heard_at >= _CALM_SECONDS:
            rate.sent = 0
        rate.heard_at = now
        self._waiting.append(entry)
        if len(self._waiting) > limits.WAITING_NOTIFICATIONS:
            self._untold[self._waiting.pop(0).event["event"]] += 1

    def take(self, now: float, *, is_last: bool = False) -> News | None:
        """The next message, which stays until `settle`. The last one accounts for all that waits, due or not."""
        lead = next(reversed(self._waiting), None) if is_last else self._first_due(now)
        if lead is None:
            return None
        before = [one.event for one in self._waiting if one.number < lead.number]
        folded = self._untold + Counter(event["event"] for event in before)
        latest = {event["event"]: event for event in reversed(before)}
        news = News(lead.event, tuple(lead.responses), lead.cause, folded, tuple(reversed(latest.values())))
        self._taken = lead.number, news
        return news

    def settle(self, now: float, *, is_delivered: bool) -> None:
        """Ends the message that was taken last. If it was not delivered, the next one counts its events."""
        assert self._taken
        (number, news), self._taken = self._taken, None
        self._untold.update(one.event["event"] for one in self._waiting if one.number <= number)
        self._waiting = [one for one in self._waiting if one.number > number]
        if is_delivered:
            self._untold -= Counter(news.folded) + Counter([news.event["event"]])
        rate = self._rate_limits[news.event["event"]]
        rate.sent, rate.sent_at = rate.sent + 1, now

    def _first_due(self, now: float) -> _Entry | None:
        first = next((one for one in self._waiting if self._due_at(one) <= now), None)
        if first is None or not self._rate_limits[first.event["event"]].is_stormy:
            return first
        return next(one for one in reversed(self._waiting) if one.event["event"] == first.event["event"])

    def _due_at(self, entry: _Entry) -> float:
        return max(entry.came_at + GATHER_SECONDS, self._rate_limits[entry.event["event"]].due_at)
