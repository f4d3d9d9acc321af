"""The tracker's own lines on stderr."""

import copy
import math
import time
from dataclasses import replace

from tracker.core.model.notices import Blamed, Ended, Notice, Refused
from tracker.dates import dated
from tracker.options import Options
from tracker.telling.describe import Words, describe
from worker._common.console import quote, say
from worker._common.text import count
from worker._common.tracebacks import apart_from, place_of, was_printed

_REFUSALS_SHOWN, _REFUSAL_WINDOW = 20, 10.0


class ConsoleSink:
    def __init__(self, shares_place_with_lines: bool = False) -> None:
        self._shares_place_with_lines = shares_place_with_lines
        self._window_end = 0.0
        self._refusals = 0

    def tell(self, notice: Notice, words: Words) -> None:
        if isinstance(notice, Refused) and not self._has_room_for_refusal():
            return
        if isinstance(notice, Ended):
            self.sum_up_refusals()
        if isinstance(notice, Blamed) and self._shares_place_with_lines:
            words = describe(_without_printed_traceback(notice), math.inf) or words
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


def prints_all_beside_stderr(options: Options) -> bool:
    """Whether a rank's traceback appears, unfiltered, where our own lines do."""
    return not (options.log_pipeline or options._hides_lines) and options.log_format == "text"


def _without_printed_traceback(notice: Blamed) -> Blamed:
    failure, place = copy.copy(notice.failure), place_of(notice.failure.traceback)
    if place and was_printed(failure.traceback, failure.last_lines):
        failure.last_lines[:] = apart_from(failure.traceback, failure.last_lines)
        failure.traceback = f"At {place}. The traceback is among the rank's lines, and in `tracker report`"
    return replace(notice, failure=failure)


def show(notice: Notice) -> None:
    """For a launcher whose stderr is not the tracker's."""
    if words := describe(notice, math.inf):
        _write(words)


def _write(words: Words) -> None:
    text = words.text if words.is_finding else f"tracker: {words.text}"
    quote(dated(text) if words.is_dated else text)
