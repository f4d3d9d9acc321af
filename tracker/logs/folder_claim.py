"""Gives each of the jobs that use one --log-dir at once a folder of its own.

The job that holds the latest claim writes into the folder itself, and the others into `job-ID` below it. A claim is a
numbered file, since creating one is atomic on every shared filesystem, and many of those have no locks.
"""

import contextlib
import os
import time
from pathlib import Path

_SILENT_SECONDS = 90.0  # A tracker touches its record for as long as it lives. NFS shows that up to a minute late.
_RELEASED = "released"


class FolderClaim:
    def __init__(self, log_dir: str | os.PathLike[str], job_id: str) -> None:
        """It may block. Raises ValueError."""
        self._top = Path(log_dir).expanduser().absolute()
        self._claim: Path | None = None
        try:
            self._top.mkdir(parents=True, exist_ok=True)
            own = self._top / f"job-{job_id}"
            self.folder = self._top if not own.exists() and self._take(job_id) else own
            self.folder.mkdir(exist_ok=True)
        except OSError as error:
            raise ValueError(f"Cannot write to --log-dir {log_dir}: {error.strerror}; choose another path") from None

    @property
    def is_displaced(self) -> bool:
        return self.folder != self._top

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self._claim:
                self._claim.write_text(_RELEASED)

    def _take(self, job_id: str) -> bool:
        claims = {int(path.name[7:]): path for path in self._top.glob(".claim-*") if path.name[7:].isdecimal()}
        latest = max(claims, default=0)
        if claims and self._is_held(claims[latest], job_id):
            return False
        try:
            with open(claim := self._top / f".claim-{latest + 1}", "x") as file:
                file.write(job_id)
        except FileExistsError:
            return False
        self._claim = claim
        for number in claims.keys() - {latest}:  # A rival that has yet to see that one must not be able to make it.
            with contextlib.suppress(OSError):
                claims[number].unlink()
        return True

    def _is_held(self, claim: Path, job_id: str) -> bool:
        try:
            holder = claim.read_text(errors="replace").strip()
            signs = [claim, *(path for path in self._top.glob("record-*.jsonl") if path.stem == f"record-{holder}")]
            silence = time.time() - max(path.stat().st_mtime for path in signs)
        except OSError:  # It is another user's.
            return True
        return holder not in (_RELEASED, job_id) and silence < _SILENT_SECONDS
