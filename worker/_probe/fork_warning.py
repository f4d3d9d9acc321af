"""From Python 3.12, a fork warns of other threads. Where the probe's is the only other, that warning is hidden."""

from __future__ import annotations

import _warnings
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WARNING = "This process (pid={}) is multi-threaded, use of {}() may lead to deadlocks in the child."
_PATTERN = r"This process \(pid=\d+\) is multi-threaded, use of fork"
_ours: list[Any] = []


def before_fork(has_probe_thread: bool) -> None:
    if sys.version_info < (3, 12):
        return
    threads = len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else 2
    # Not through `filterwarnings`, after which warnings that are shown once would be shown again.
    filters: Any = sys.modules.get("warnings", _warnings).filters
    others = [entry for entry in filters if entry not in _ours]
    is_hidden = has_probe_thread and threads == 2
    new = [("ignore", text, DeprecationWarning, None, 0) for text in _texts()] if is_hidden else []
    _ours.extend(entry for entry in new if entry not in _ours)
    filters[:] = new + others


def _texts() -> list[Any]:
    """Libraries that read the filters expect a pattern. Without `re`, Python compares the whole text."""
    if re := sys.modules.get("re"):
        return [re.compile(_PATTERN)]
    return [_WARNING.format(os.getpid(), call) for call in ("fork", "forkpty")]
