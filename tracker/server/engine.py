"""Drives the core: gives it the time, journals its changes, and only then performs its effects."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from tracker.core.events import Event, Joined, Notice, Send, Tick
from tracker.core.job import Job
from tracker.server.waiting import in_thread
from tracker.state.journal import Journal, JournalLost
from tracker_proto.v1 import tracker_pb2 as pb

TICK_SECONDS = 0.05
_LONGEST_STEP = 0.5


class Clock:
    """Leaves out the time for which this process did not run, so that a paused tracker blames nobody for it."""

    def __init__(self) -> None:
        self._now = 0.0
        self._read_at = time.monotonic()

    def now(self) -> float:
        earlier, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - earlier, _LONGEST_STEP)
        return self._now


class Recipient(Protocol):
    def deliver(self, message: pb.Down, data: bytes) -> None:
        """`data` is `message`, serialised once for all its recipients."""

    def hang_up(self) -> None: ...


_Delivery = tuple[list[Recipient], pb.Down]


class Engine:
    def __init__(self, job: Job, journal: Journal | None, notify: Callable[[Notice], None]) -> None:
        self.job = job
        self.journal = journal
        self.recipients: dict[str, Recipient] = {}
        self._notify = notify
        self._clock = Clock()
        self._held: list[_Delivery | Notice] = []
        self._committing = False
        self._has_work = asyncio.Event()

    def handle(self, event: Event) -> None:
        self._handle(event, self._clock.now())

    def connect(self, recipient: Recipient, joined: Joined) -> None:
        now = self._clock.now()
        self._handle(Tick(), now)  # What was due before this stream opened must not reach it ahead of its assignment.
        self.recipients[joined.join.incarnation] = recipient
        self._handle(joined, now)

    def _handle(self, event: Event, now: float) -> None:
        for effect in self.job.handle(event, now):
            if isinstance(effect, Send):
                # Addressed now: a stream that opens during the commit must start from its own assignment.
                self._held.append(([*filter(None, map(self.recipients.get, effect.members))], effect.message))
            else:
                self._held.append(effect)
        if not self.journal:
            self.job.context.take_changes()
            self._perform(self._take_held())
        elif self._committing or self.job.context.dirty or not self._leads():
            self._has_work.set()
        else:
            self._perform(self._take_held())

    async def tick_forever(self) -> None:
        while True:
            self.handle(Tick())
            await asyncio.sleep(TICK_SECONDS)

    async def commit_forever(self) -> None:
        """Whatever happens during one commit joins the next. Raises JournalLost."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            self._committing = True
            held, changes = self._take_held(), self.job.context.take_changes()
            if self.journal and changes:
                await in_thread(self.journal.commit, changes)
            if self.journal:
                self.journal.check()
            self._committing = self._has_work.is_set()
            self._perform(held)

    def _leads(self) -> bool:
        try:
            if self.journal:
                self.journal.check()
        except JournalLost:
            return False
        return True

    def _take_held(self) -> list[_Delivery | Notice]:
        held, self._held = self._held, []
        return held

    def _perform(self, effects: list[_Delivery | Notice]) -> None:
        for effect in effects:
            if isinstance(effect, tuple):
                recipients, message = effect
                data = message.SerializeToString()
                for recipient in recipients:
                    recipient.deliver(message, data)
            else:
                self._notify(effect)
