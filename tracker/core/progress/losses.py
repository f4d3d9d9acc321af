"""Notices that a loss has turned to NaN, be it in a line, in a framework's loop or in `log_tracker`'s fields.

Scripts also show NaN for what they have not computed, and print the word in prose. So the word alone proves nothing.
It is news where a number used to be.
"""

import math
import re
from dataclasses import dataclass

from tracker.core.progress.count import Reading
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import quotable

_IS = r"""['"]?[\s:=|]*\[?(?:tensor\(|array\()?['"]?[-+]?"""
LOSS = re.compile(
    rf"(?P<name>loss(?![a-z_/]*scale)[a-z_/]{{0,40}}?(?: train)?){_IS}(?<![a-z_])(?P<value>nan(?!\w)|\d[\d.]*)"
)
EVALUATION = re.compile(r"(?<![a-z])(?:eval(?:uat[a-z]+)?|val(?:id(?:at[a-z]+)?)?|test(?:ing)?|dev|sanity)(?![a-z])")
_NAN_GRADIENT = re.compile(rf"norm{_IS}nan")
_WORD = re.compile(r"(?<![a-z])(?!nan|inf)[a-z]{3,}")
_NUMBER = re.compile(r"nan|-?\d+(?:\.\d*)?(?:e[-+]?\d{1,3})?")
_FEW = 4
_MOST_LOSSES, _MOST_WARNINGS = 256, 3


@dataclass
class _PrintedLoss:
    """One value of one print statement."""

    numbers: int = 0
    """In a row, before the NaNs."""
    nans: int = 0
    longest_gap: int = 0
    """The most NaNs that have come between two numbers."""
    is_told: bool = False
    shown: int = 0


class Losses:
    """Those of one launcher's seats, or of one rank that logs them."""

    def __init__(self) -> None:
        self._warnings = 0
        self._printed: dict[tuple[int, str], _PrintedLoss] = {}
        self._latest: dict[int, tuple[_PrintedLoss, float]] = {}

    def latest(self, rank: int) -> float | None:
        """Of the loss that it shows most often, which a mean at the end or a further term is not."""
        return self._latest[rank][1] if rank in self._latest else None

    def take(self, rank: int, host: str, text: str, reading: Reading | None, line: str = "") -> pb.Warning | None:
        """`text` is `line` in lower case and without colours. A loss that was a number again is warned of again."""
        was_told = any(loss.is_told for loss in self._printed.values())
        if not self._has_turned(rank, text, reading) or was_told or self._warnings >= _MOST_WARNINGS:
            return None
        self._warnings += 1
        when = f" at step {reading.step:,}" if reading else ""
        words = f"the loss is nan{when}, on rank {rank} on {host}" + (f": {line.strip()}" if line else "")
        return pb.Warning(kind=WarningKind.NAN, subject=str(self._warnings), text=quotable(words), job_wide=True)

    def _has_turned(self, rank: int, text: str, reading: Reading | None) -> bool:
        matches = list(LOSS.finditer(text))
        # The transformers Trainer leaves NaNs out of its mean. In half precision, a NaN gradient alone is routine.
        is_hidden = bool(_NAN_GRADIENT.search(text)) and not any(match["value"].strip("0.") for match in matches)
        has_turned = False
        for match in matches:
            name = " ".join(_WORD.findall(text[: match.end("name")])[-3:])
            loss = self._find(rank, name)
            if not EVALUATION.search(name) and (number := _NUMBER.search(text, match.start("value") - 1)):
                self._note(rank, loss, math.nan if is_hidden else float(number[0]))
            if is_hidden or match["value"] == "nan":
                loss.nans += 1
                if loss.nans >= self._nans_needed(loss, name, is_hidden, reading) + 3 * loss.longest_gap:
                    has_turned = loss.is_told = True
            elif match["value"].strip("0."):  # 0 is a placeholder too.
                if loss.nans:
                    loss.longest_gap = max(loss.longest_gap, loss.nans if loss.numbers else 0)
                    loss.numbers, loss.nans, loss.is_told = 0, 0, False
                loss.numbers += 1
        return has_turned

    def _note(self, rank: int, loss: _PrintedLoss, value: float) -> None:
        loss.shown += 1
        usual, _ = self._latest.get(rank, (loss, value))
        if loss is usual or loss.shown > usual.shown:
            self._latest[rank] = loss, value

    def _nans_needed(self, loss: _PrintedLoss, name: str, is_hidden: bool, reading: Reading | None) -> float:
        if loss.numbers > 1:
            return 1
        if EVALUATION.search(name):  # It may be a number only in the line after each evaluation.
            return math.inf
        if loss.numbers or is_hidden:
            return _FEW
        # It has never been a number. That is no placeholder if a framework has logged it, or the job is half over.
        is_due = reading and (reading.is_exact or (reading.lap is None and reading.step > reading.total / 2 > 0))
        return _FEW if is_due and not any(other.numbers for other in self._printed.values()) else math.inf

    def _find(self, rank: int, name: str) -> _PrintedLoss:
        """Prose makes ever new names, so those that were seen longest ago give way."""
        loss = self._printed[rank, name] = self._printed.pop((rank, name), _PrintedLoss())
        if len(self._printed) > _MOST_LOSSES:
            del self._printed[next(iter(self._printed))]
        return loss
