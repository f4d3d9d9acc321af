"""The tracker's own lines on stderr."""

import math
import time

from tracker.core.model.notices import Ended, Notice, Refused
from tracker.telling.describe import Words, describe
from worker._common.console import quote, say
from worker._common.dates import dated
from worker._common.text import count

_REFUSALS_SHOWN, _REFUSAL_WINDOW = 20, 10.0


class Console:
    def __init__(self) -> None:
        self._window_end = 0.0
        self._refusals = 0

    def tell(self, notice: Notice, words: Words) -> None:
        if isinstance(notice, Refused) and not self._has_room_for_refusal():
            return
        if isinstance(notice, Ended):
            self.sum_up_refusals()
        _write(words)

    def sum_up_refusals(self) -> None:
        if self._refusals > _REFUSALS_SHOWN:
            say(f"refused {count(self._refusals - _REFUSALS_SHOWN, 'more caller')}")
        self._refusals = 0

    def _has_room_for_refusal(self) -> bool:
        if time.monotonic() >= self._window_end:
            self.sum_up_refusals()
            self._window_end = time.monotonic() + _REFUSAL_WINDOW
        self._refusals += 1
        return self._refusals <= _REFUSALS_SHOWN


def show(notice: Notice) -> None:
    """For a launcher whose stderr is not the tracker's."""
    if words := describe(notice, math.inf):
        _write(words)


def _write(words: Words) -> None:
    text = words.text if words.is_finding else f"tracker: {words.text}"
    quote(dated(text) if words.is_dated else text)
