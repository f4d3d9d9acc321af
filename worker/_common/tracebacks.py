"""Reads an error that has come as text, in order to show it briefly and once."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from worker._probe.waits import is_users

_FRAME = re.compile(r'^[ |]*File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)
_TORCHS_PREFIX = re.compile(r"^\[rank\d+\]: ?")
ASSERTION_MARK = "] Assertion `"
"""Every line that `kernel_assertion` takes has it, and it is much cheaper to look for."""
# As in: /src/Indexing.cu:16: gather_kernel: block: [8,0,0], thread: [0,0,0] Assertion `ind < size` failed.
_ASSERTION = re.compile(r"(\S+:\d+): (.+?): block: \[[\d, ]+\], thread: \[[\d, ]+\] Assertion `(.*)` failed")
_ASSERTION_CHARS = 2000


class KernelAssertion(NamedTuple):
    place: str
    kernel: str
    condition: str


def kernel_assertion(line: str) -> KernelAssertion | None:
    """It is the same for all the threads of a GPU that fail it, each of which prints a line."""
    found = _ASSERTION.match(line, 0, _ASSERTION_CHARS) if ASSERTION_MARK in line else None
    return KernelAssertion(*found.groups()) if found else None


def place_of(traceback: str) -> str:
    """The user's innermost line, as in `train.py:42 in step`. A stack lists it first, and an exception last."""
    frames = _FRAME.findall(traceback)
    frames = frames[::-1] if "(most recent call last)" in traceback else frames
    if not frames:
        return ""
    file, line, function = next((frame for frame in frames if is_users(frame[0])), frames[0])
    return f"{file.rpartition('/')[2]}:{line} in {function.strip()}"


def was_printed(traceback: str, last_lines: Sequence[str]) -> bool:
    """Whether the process has printed this exception itself."""
    printed = {_TORCHS_PREFIX.sub("", line).strip() for line in last_lines}
    return "(most recent call last)" in traceback and traceback.rstrip().rpartition("\n")[2].strip() in printed


def apart_from(traceback: str, last_lines: Sequence[str]) -> list[str]:
    """The lines that are not the traceback once more. Empty if only blank ones are left."""
    repeated = {line.strip() for line in traceback.splitlines()}
    kept, is_within = [], False
    for line in last_lines:
        text = _TORCHS_PREFIX.sub("", line)
        is_within = text.strip() in repeated or (is_within and text.startswith("  "))
        if not is_within:
            kept.append(line)
    return kept if any(line.strip() for line in kept) else []
