"""Reads a traceback that has come as text, in order to show it briefly and once. Nothing is decided by it."""

import re
from collections.abc import Sequence

from worker._probe.waits import is_users

_FRAME = re.compile(r'^[ |]*File "(.+)", line (\d+),? in (.+)$', re.MULTILINE)
_TORCHS_PREFIX = re.compile(r"^\[rank\d+\]: ?")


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
        kept += [] if is_within else [line]
    return kept if any(line.strip() for line in kept) else []
