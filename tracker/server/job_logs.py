"""Opens the places that one job's lines go to, and closes them."""

from tracker.config import Config
from tracker.logs import screen, sinks
from tracker.logs.folder_claim import FolderClaim
from tracker.logs.relay import Outlets
from tracker.records import folder, log_places
from tracker.records.kept_log import KeptLog
from worker._common.console import say

_STALLED_SECONDS = 2.0


class JobLogs:
    def __init__(self, config: Config, job_id: str, file: sinks.LogFile | None) -> None:
        """It may block. Raises ValueError."""
        options = config.options
        self._claim = FolderClaim(options.log_dir, job_id) if options.log_dir else None
        log_dir = self._claim.folder if self._claim else None
        if self._claim and self._claim.is_displaced:
            say(f"another job is using --log-dir, so this one's lines go to {log_dir}")
        self.facts = log_places.note(options.log_file, log_dir) | {"keeps_log": config.kept_bytes > 0}
        """For the record."""
        self._kept = KeptLog(folder.of_user(), job_id, config.kept_bytes, say) if config.kept_bytes else None
        renderer = options._prefixed_lines.as_text if options._prefixed_lines else None
        self.outlets = Outlets(
            screen.Callback(options.on_log, say)
            if options.on_log
            else screen.Streams(options.log_format, renderer, say),
            file,
            sinks.RankFiles(log_dir, say) if log_dir else None,
            self._kept.add if self._kept else Outlets.keep,
        )

    def close(self, seconds: float) -> None:
        """Waits this long for the kept log. It may block, but only the first time."""
        kept, claim, self._kept, self._claim = self._kept, self._claim, None, None
        if claim:
            claim.release()
        if kept and any(one and one.has_failed for one in (self.outlets.file, self.outlets.rank_files)):
            kept.outrank_files()
        if kept:
            kept.close()
            kept.wait(min(seconds, _STALLED_SECONDS))
