"""The pattern of --progress."""

import re

from tracker.logs.patterns import Pattern
from tracker_proto import limits
from worker._common.text import without_colours

_EXAMPLE = r"'step (?P<step>\d+)/(?P<total>\d+)'"
_LONGEST_LINE = 2000


class StepPattern:
    def __init__(self, text: str) -> None:
        """Raises ValueError."""
        try:
            self._pattern = Pattern(text)
        except re.error as error:
            raise ValueError(f"--progress is no regular expression ({error}); write it as in {_EXAMPLE}") from None
        if "step" not in self._pattern.group_names:
            raise ValueError(f"--progress needs a group named step, as in {_EXAMPLE}")

    def read(self, line: str) -> tuple[int, int] | None:
        """Returns the step, and the total or 0. Raises TimeoutError within milliseconds."""
        groups = self._pattern.groups_in(without_colours(line[:_LONGEST_LINE]))
        step = _whole(groups.get("step"))
        return None if step is None else (step, _whole(groups.get("total")) or 0)


def _whole(text: str | None) -> int | None:
    digits = re.sub(r"[,_ ]", "", text or "")
    return int(digits) if digits.isdecimal() and int(digits) <= limits.LARGEST_STEP else None
