"""Python's `logging` through the tracker."""

import logging
import threading

from worker._common.threads import current_background
from worker._log import log_tracker


class TrackerHandler(logging.Handler):
    """Sends `logging` records to the tracker, with their level, logger name and exception text."""

    _busy = threading.local()

    def handle(self, record: logging.LogRecord) -> bool:
        # Without Handler's lock: a logger that waits for room would otherwise block the thread that makes room.
        wanted = bool(self.filter(record))
        if wanted:
            self.emit(record)
        return wanted

    def emit(self, record: logging.LogRecord) -> None:
        # What gRPC logs while sending would loop. So would an `on_log`, or a stderr, that leads to `logging`.
        if getattr(self._busy, "now", False) or record.name.partition(".")[0] == "grpc":
            return
        self._busy.now = True
        try:
            if not ((thread := current_background()) and thread.carries_logs):
                log_tracker(self.format(record), level=record.levelno, logger=record.name)
        except Exception:
            self.handleError(record)
        finally:
            self._busy.now = False
