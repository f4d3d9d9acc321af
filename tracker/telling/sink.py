"""What every place that is told of a job's notices must offer."""

from typing import Protocol

from tracker.core.model.notices import Notice
from tracker.telling.describe import Words


class Sink(Protocol):
    def tell(self, notice: Notice, words: Words) -> None:
        """It is called on the tracker's loop, so it must not block. It may leave out what it has no use for."""
