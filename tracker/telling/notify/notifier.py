"""Delivers a job's events. Each receiver has its own thread, so a dead one holds up nothing else."""

import math
import threading
import time
from collections.abc import Callable
from concurrent import futures

import tenacity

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
_ATTEMPTS = 15  # With the waits below, they span about eight minutes.
_ATTEMPTS_IN_SILENCE = 5
_CLOSING_PAUSE = 2.0
_back_off = tenacity.wait_exponential(0.5, max=60)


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

        self._couriers = [_Courier(one, Backlog(subscription.events), word) for one in subscription.receivers]

    def tell(self, event: Event) -> None:
        """Returns at once."""
        for courier in self._couriers:
            courier.add(event)

    def close(self) -> None:
        """Sends what is left, and waits CLOSING_SECONDS for that at most."""
        began = time.monotonic()
        deadline = began + CLOSING_SECONDS
        for courier in self._couriers:
            courier.wind_up(last_chance=deadline - _CLOSING_PAUSE)
        if not all(courier.done.wait(began + _QUIET_SECONDS - time.monotonic()) for courier in self._couriers):
            say(f"waiting up to {CLOSING_SECONDS:g} s for the last notification to be taken")
        for courier in self._couriers:
            courier.finish(deadline)


class _Courier:
    def __init__(self, receiver: Receiver, backlog: Backlog, word: Callable[[News], Message]) -> None:
        self._receiver = receiver
        self._backlog = backlog
        self._word = word
        self._changed = threading.Condition()  # It also guards the backlog.
        self._over_at = self._last_chance = math.inf
        self._not_before = 0.0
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
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_exception(lambda error: isinstance(error, Undelivered) and error.may_pass),
                wait=self._pause_before_retry,
                stop=tenacity.stop_after_attempt(_ATTEMPTS),
                sleep=self._sleep,
                reraise=True,
            )
            try:
                retrying(self._attempt)
            except Undelivered as error:
                self._say_once(str(error))
            with self._changed:
                self._backlog.settle(time.monotonic(), is_delivered=not self._trouble)
        self.done.set()

    def _await_news(self) -> bool:
        with self._changed:
            while not self._is_over and (left := self._backlog.due_at - time.monotonic()) > 0:
                self._changed.wait(finite(left))
            return self._backlog.due_at < math.inf and not self._is_abandoned

    def _attempt(self) -> None:
        """Each attempt words its message anew, so that the job's end never waits behind older news."""
        with self._changed:
            now = time.monotonic()
            news = None if self._is_late else self._backlog.take(now + GATHER_SECONDS * self._is_over)
            news = news or self._backlog.take(now, is_last=True)
        assert news
        try:
            send_in_time(self._receiver, self._word(news), self._is_overtaken)
            self._trouble = ""
        except Overtaken as slow:
            self._overtaken.append(slow.sent)
            raise
        except Undelivered as error:
            self._trouble = str(error)
            raise

    def _pause_before_retry(self, state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, Undelivered)
        self._not_before = time.monotonic() + error.retry_after
        if state.attempt_number == _ATTEMPTS_IN_SILENCE:
            self._say_once(str(error))
        return max(error.retry_after, _back_off(state))

    def _sleep(self, seconds: float) -> None:
        """The job's end cuts our own back-off short, and only the last chance a wait that the receiver asked for."""
        began = time.monotonic()
        with self._changed:
            while not self._is_abandoned:
                hurried = max(self._not_before, self._over_at, began + _CLOSING_PAUSE)
                last_chance = self._last_chance if self._last_chance > began else math.inf
                if (left := min(began + seconds, hurried, last_chance) - time.monotonic()) <= 0:
                    return
                self._changed.wait(left)
        raise Undelivered(self._trouble)

    def _say_once(self, why: str) -> None:
        if why not in self._said and not self._is_abandoned:
            self._said.add(why)
            say(f"warning: cannot notify {self._receiver.name}: {why}")

    def _crashed(self, error: BaseException) -> None:
        self._say_once(f"sending has raised {type(error).__name__}")  # Its words may hold the URL.
        self.done.set()
