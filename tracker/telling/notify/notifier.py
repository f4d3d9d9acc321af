"""Delivers a job's events. Each receiver has its own thread, so a dead one holds up nothing else."""

import math
import threading
import time
from collections.abc import Callable
from concurrent import futures

from tracker.records.events import ENDED, Event
from tracker.telling.notify.backlog import GATHER_SECONDS, Backlog, News
from tracker.telling.notify.message import Message, compose
from tracker.telling.notify.receivers import Overtaken, Receiver, Undelivered, send_in_time
from tracker.telling.notify.subscription import Subscription
from worker._common.console import say
from worker._common.threads import Background, Latch
from worker._common.timeouts import finite

CLOSING_SECONDS = 8.0
_QUIET_SECONDS = 1.5
_UNHURRIED_SECONDS = 1.0  # Once the job is over, messages go one by one for this long, and then as one.
_ATTEMPTS = 15  # With the pauses below, they span about eight minutes.
_ATTEMPTS_IN_SILENCE = 5
_FIRST_PAUSE, _LONGEST_PAUSE, _CLOSING_PAUSE = 0.5, 60.0, 2.0


class Notifier:
    def __init__(
        self,
        subscription: Subscription,
        first: Callable[[], Event],
        hide: Callable[[Event], Event] = dict,
        ends_stalls: bool = False,
    ) -> None:
        """`first` gives the record's first event. `hide` may be slow, so it runs on the receivers' threads."""

        def word(news: News) -> Message:
            return compose(news.map(hide), hide(first()), ends_stalls)

        self._deliveries = [_Delivery(one, Backlog(subscription.events), word) for one in subscription.receivers]

    def tell(self, event: Event) -> None:
        """Returns at once."""
        for delivery in self._deliveries:
            delivery.add(event)

    def close(self) -> None:
        """Sends what is left, and waits CLOSING_SECONDS for that at most."""
        began = time.monotonic()
        deadline = began + CLOSING_SECONDS
        for delivery in self._deliveries:
            delivery.wind_up(last_chance=deadline - _CLOSING_PAUSE)
        if not all(delivery.done.wait(began + _QUIET_SECONDS - time.monotonic()) for delivery in self._deliveries):
            say(f"waiting up to {CLOSING_SECONDS:g} s for the last notification to be taken")
        for delivery in self._deliveries:
            delivery.finish(deadline)


class _Delivery:
    """Of all messages to one receiver."""

    def __init__(self, receiver: Receiver, backlog: Backlog, word: Callable[[News], Message]) -> None:
        self._receiver = receiver
        self._backlog = backlog
        self._word = word
        self._changed = threading.Condition()  # It also guards the backlog.
        self._over_at = self._last_chance = math.inf
        self._is_abandoned = False
        self._trouble = ""  # Why the latest attempt has failed, if it has.
        self._said: set[str] = set()
        self._overtaken: list[futures.Future[None]] = []
        self.done = Latch()
        Background("notify", self._deliver_all, self._crashed).try_start()

    def add(self, event: Event) -> None:
        with self._changed:
            self._backlog.add(event, time.monotonic())
            self._changed.notify()
        if event["phase"] in ENDED:  # The tracker may linger for long.
            self.wind_up()

    def wind_up(self, last_chance: float = math.inf) -> None:
        with self._changed:
            self._last_chance = min(self._last_chance, last_chance)
            self._over_at = min(self._over_at, time.monotonic())
            self._changed.notify()

    def finish(self, deadline: float) -> None:
        if not self.done.wait(deadline - time.monotonic()):
            self._say_once(self._trouble or f"it has not taken the last message within {CLOSING_SECONDS:g} s")
            with self._changed:
                self._is_abandoned = True
                self._changed.notify()
        futures.wait(self._overtaken, max(deadline - time.monotonic(), 0))
        self._receiver.abandon()

    @property
    def _is_over(self) -> bool:
        return self._over_at < math.inf

    @property
    def _is_late(self) -> bool:
        return time.monotonic() - self._over_at >= _UNHURRIED_SECONDS

    def _is_overtaken(self) -> bool:
        with self._changed:
            return self._is_late and self._backlog.has_newer

    def _deliver_all(self) -> None:
        while self._await_news():
            self._deliver_next()
            with self._changed:
                self._backlog.settle(time.monotonic(), is_delivered=not self._trouble)
        self.done.set()

    def _await_news(self) -> bool:
        with self._changed:
            while not self._is_over and (left := self._backlog.due_at - time.monotonic()) > 0:
                self._changed.wait(finite(left))
            return self._backlog.due_at < math.inf and not self._is_abandoned

    def _deliver_next(self) -> None:
        """Each attempt words its message anew, so that the job's end never waits behind older news."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                send_in_time(self._receiver, self._word(self._take_news()), self._is_overtaken)
                self._trouble = ""
                return
            except Overtaken as slow:
                self._overtaken.append(slow.sent)
                error: Undelivered = slow
            except Undelivered as failure:
                self._trouble, error = str(failure), failure
            if attempt in (_ATTEMPTS_IN_SILENCE, _ATTEMPTS) or not error.may_pass:
                self._say_once(str(error))
            if attempt == _ATTEMPTS or not error.may_pass:
                return
            self._sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE), error.retry_after)
            if self._is_abandoned:
                return

    def _take_news(self) -> News:
        with self._changed:
            now = time.monotonic()
            news = None if self._is_late else self._backlog.take(now + GATHER_SECONDS if self._is_over else now)
            news = news or self._backlog.take(now, is_last=True)
        assert news
        return news

    def _sleep(self, back_off: float, retry_after: float) -> None:
        """The job's end cuts our own back-off short, and only the last chance a wait that the receiver asked for."""
        began = time.monotonic()
        with self._changed:
            while not self._is_abandoned:
                own_end = min(began + back_off, max(self._over_at, began + _CLOSING_PAUSE))
                last_chance = self._last_chance if self._last_chance > began else math.inf
                if (left := min(max(own_end, began + retry_after), last_chance) - time.monotonic()) <= 0:
                    return
                self._changed.wait(left)

    def _say_once(self, why: str) -> None:
        if why not in self._said and not self._is_abandoned:
            self._said.add(why)
            say(f"warning: cannot notify {self._receiver.name}: {why}")

    def _crashed(self, error: BaseException) -> None:
        self._say_once(f"sending has raised {type(error).__name__}")  # Its words may hold the URL.
        self.done.set()
