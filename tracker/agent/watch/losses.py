"""Notices that the loss in a script's lines has turned to NaN."""

import re

_LOSS = re.compile(r"""([\w/-]{0,40}loss)['"]?\s*[:=]?\s*\[?(?:tensor\(|array\()?['"]?[-+]?(nan(?!\w)|\d)""")
_MOST_NAMES = 64
_SIGHTINGS = 3


class Losses:
    def __init__(self) -> None:
        self._were_numbers: set[str] = set()
        self._sightings = 0

    def is_nan(self, text: str) -> bool:
        """Takes a `plain` line. A loss that has not been computed yet is often shown as NaN, and that is no news."""
        for name, value in _LOSS.findall(text):
            if value != "nan":
                self._were_numbers.update([name] * (len(self._were_numbers) < _MOST_NAMES))
            elif name in self._were_numbers:
                return True
            elif name == "loss" or "train" in name:
                self._sightings += 1
        return self._sightings >= _SIGHTINGS
