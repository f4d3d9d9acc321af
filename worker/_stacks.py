"""This process's Python stacks, in a form that is equal for ranks that are at the same place."""

import os
import sys
import threading
import traceback
from types import FrameType

from tracker_proto import limits
from worker import _process
from worker._common.text import cut_middle, encodable
from worker._common.threads import Background

_GRPC = f"{os.sep}grpc{os.sep}"


def describe(own: threading.Thread) -> str:
    other_workers = list(_process.groups.values())
    frames = sys._current_frames()
    others = set()
    for thread in threading.enumerate():
        if thread is not own and thread not in other_workers and not isinstance(thread, Background):
            stack = _format(frames.get(thread.ident or 0))
            if stack and _GRPC not in stack.partition("\n")[0]:
                others.add(f"Another thread:\n{stack}")
    stack = _format(frames.get(own.ident or 0)) if own.is_alive() else ""
    return encodable(cut_middle("".join([stack, *sorted(others)]), limits.TRACEBACK_CHARS))


def _format(frame: FrameType | None) -> str:
    """Without the frames of `threading`, or those below a call into this library."""
    entries = (
        [entry for entry in traceback.extract_stack(frame) if entry.filename != threading.__file__] if frame else []
    )
    ours = [
        index for index, entry in enumerate(entries) if entry.filename.startswith(os.path.dirname(__file__) + os.sep)
    ]
    return "".join(traceback.format_list(entries[: ours[0]] if ours and ours[0] else entries))
