"""What every reader has in common."""

from __future__ import annotations

import _thread

from ..torch_groups import TorchGate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..waits import Frame

STILL_SECONDS = 0.7
"""A costly reading is worth making once the thread has stood for this long."""


class View:
    """What the readers know together. Each sees what those before it in `READERS` have just written."""

    def __init__(self) -> None:
        self.thread = _thread.get_ident()
        """The thread that is followed."""
        self.torch = TorchGate()
        self.now = 0.0
        """Seconds on a clock that skips the time for which the process was stopped. The times below are on it."""
        self.step = 0.0
        """Seconds since the last tick."""
        self.wants_threads = self.wants_blame = self.wants_locals = False
        """What this sample has been asked for."""
        self.is_profiling = False
        self.is_urgent = False
        """A reader sets this in a tick, to have the sample sent at once."""
        self.stack: list[Frame] = []
        self.cpu_share = 0.0
        """Of a core, that it has used since the last tick."""
        self.stirred_at = 0.0
        """When a glance last found it under another stack than the glance before."""
        self.stepped_at = 0.0
        """The same, or at another instruction of one line. One native call that spins shows neither."""
        self.stood_at = 0.0
        """When the thread last ran."""
        self.busy_at = 0.0
        """When it last did more than wake to poll."""
        self.arrived_at = 0.0
        """When it came to the stack that it still has."""
        self.moved_at = 0.0
        """When it last came out of a wait, or began or completed a collective."""
        self.op = ""
        """The known wait that the stack shows."""
        self.entered_at = 0.0
        """When that call began."""
        self.counts: dict[str, int] = {}
        self.counted_groups: list[str] = []
        """The groups whose counts leave out sends and receives, so that all their members must reach the same."""


class Reader:
    """It runs on the probe's thread. It must not block, import, or keep any object of the script's alive."""

    subject = ""
    """Completes the launcher's sentence "the probe has stopped reading ..."."""

    def __init__(self, view: View) -> None:
        self.view = view

    def glance(self) -> None:
        """Called at uneven times, ten to a hundred times a second, and so for next to no work."""

    def tick(self) -> None:
        """Called four times a second, for what must be followed closely and costs microseconds."""

    def report(self, sample: dict[str, Any]) -> None:
        """Called about once a second, straight after a tick, to add values of JSON's types to the sample."""
