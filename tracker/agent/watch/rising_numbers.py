"""Whether any number that a seat prints is rising, whatever it counts. It has no I/O and no clock.

This is a sign of life, and not a step. So it needs no label, but it must not be fooled by what a stuck program prints:
the time, a gauge that goes up and down, or the number of its retries.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_TIME_UNIT = r"(?:[mnuµ]?s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)"
_TIME = re.compile(
    r"\b[iwef]\d{4}(?= \d\d:)|(?<!\d)\d+(?::\d\d)+(?:[.,]\d+)?"  # glog's date, and a clock
    r"|\d{4}[-/]\d\d[-/]\d\d(?:[t_ ]\d\d[-:_]?\d\d[-:_]?\d\d(?:[.,]\d+)?)?|\d\d/\d\d/\d{2,4}|\b\d{8}[-t_]\d{6}"
    r"|\b[12]\d{9}(?:\d{3}){0,3}(?:\.\d+)?\b"  # since 1970
    rf"|(?<![\w.])(?:[\d.]+ ?/ ?)?(?:[\d.]+ ?{_TIME_UNIT})+\b(?![:=]|/\d)"
    r"""|(?:elapsed|time|timestamp|\bts|\bt|\bage|\beta|seconds|secs)(?:_\w+)?['"]?[ :=]+[\d.]+"""
    r"|(?<![\w.])[\d.]+ ?[a-z]*/s\b"  # A rate changes with the time alone.
    r"""|(?:retries|attempts)['"]?[ :=]+\d+"""  # A tally beside other counts does not make the line a retry.
)
_RETRY = re.compile(
    r"(?<![a-z])(?:re-?tr(?:y|ying|ies)|attempt(?:s|ing)?|tr(?:y|ies|ying)|reconnect\w*|poll(?:ing)?|waited"
    r"|wait(?:ing)? (?:for|on|until)|still waiting)(?![a-z])"
)
_FIELD = re.compile(
    r"(?P<word>[a-z]+)|(?<![a-z\d.])(?P<value>\d[\d,]{0,18}(?P<fraction>\.\d+)?)(?P<scale>[kmgt]?)"
    r"(?:i?b? ?(?:/|of) ?(?P<total>\d[\d,.]*)|(?P<bar>%|[a-z]* \[))?(?:e[-+]?\d+(?P<power>))?"
)
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_RISES_PER_FALL = 3
_MOST_COUNTERS = 256


@dataclass
class _Counter:
    value: float
    credit: int = 0
    """A gauge falls about as often as it rises, and so stays in debt. A count that begins again soon pays its debt."""


class RisingNumbers:
    def __init__(self) -> None:
        self.rose_at = float("-inf")
        self._counters: dict[str, _Counter] = {}

    def take(self, lines: Iterable[tuple[str, float]]) -> None:
        """Takes `plain` lines with their times. Only a number's last value counts, so a roll call is no rise."""
        latest = {name: (value, at) for text, at in lines for name, value in _numbers(text)}
        for name, (value, at) in latest.items():
            counter = self._counters.pop(name, None) or _Counter(value)
            if value > counter.value:
                counter.credit += 1
                if counter.credit > 0:
                    self.rose_at = max(self.rose_at, at)
            elif value < counter.value:
                counter.credit = min(counter.credit - _RISES_PER_FALL, _RISES_PER_FALL)
                counter.credit = max(counter.credit, -4 * _RISES_PER_FALL)
            counter.value, self._counters[name] = value, counter
        for name in list(self._counters)[:-_MOST_COUNTERS]:
            del self._counters[name]


def is_retry(text: str) -> bool:
    return "loss" not in text and bool(_RETRY.search(text)) and bool(_RETRY.search(_TIME.sub(" ", text)))


def _numbers(text: str) -> Iterator[tuple[str, float]]:
    """Each is named by its total, or else by the words before it, since the rest of its line may change."""
    if is_retry(text):
        return
    words, place = ["", ""], 0
    for field in _FIELD.finditer(_TIME.sub(" ", text)):
        if field["word"]:
            words, place = [words[1], field["word"]], 0
            continue
        place += 1
        if field["power"] is None and (field["total"] or field["bar"] or not field["fraction"]):
            name = f"of {field['total']}" if field["total"] else f"{words[0]} {words[1]} {place}"
            yield name, float(field["value"].replace(",", "")) * _SCALES[field["scale"]]
