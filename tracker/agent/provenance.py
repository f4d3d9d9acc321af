"""Tells the tracker how to run this launcher again. It is gathered beside the job, and nothing waits for it."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracker.agent.system.process import Program, Runner
from tracker.tasks import Tasks
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.link import Link
from worker._common import secrets
from worker._common.text import cut, encodable
from worker._watch.samples import WRONG_DATA

# These stand in for flags, or say which GPUs a role has. A scheduler sets the last kind anew for each job.
_FLAG_VARIABLES = r"TRACKER_(ADDRESS|ADDRESS_FILE|HOSTS|JOB)|PET_\w+"
_DEVICE_VARIABLES = r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
# It must take no lock that the user's own git would meet, and start no daemon.
_GIT = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false")


def line_of(typed: Sequence[str], variables: Mapping[str, str]) -> str:
    """For a shell, and without its secrets."""
    wanted = _FLAG_VARIABLES if "SLURM_JOB_ID" in variables else f"{_FLAG_VARIABLES}|{_DEVICE_VARIABLES}"
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items() if re.fullmatch(wanted, name)]
    line = " ".join([*sorted(settings), shlex.join(typed)]) if typed else ""
    return cut(encodable(secrets.hide(line)[0]), limits.LAUNCH_LINE_CHARS)


class ProvenanceReporter:
    def __init__(self, line: str, runner: Runner, tasks: Tasks) -> None:
        self._known = pb.Provenance(line=line)
        self._runner = runner
        self._tasks = tasks
        self._link: Link | None = None
        self._has_asked_git = False
        with contextlib.suppress(OSError):  # It has been deleted.
            self._known.folder = encodable(os.getcwd())

    def tell(self, link: Link | None) -> None:
        """Now, and whenever more is known. None if another launcher speaks for this one's role."""
        self._link = link
        if link:
            self.ask_git()
            self._send()

    def ask_git(self) -> None:
        if not self._has_asked_git:
            self._has_asked_git = True
            self._tasks.spawn(self._read_repository())

    async def _read_repository(self) -> None:
        """The commit is known at once, but in a huge tree the rest may never be. Untracked files are mostly outputs."""
        commit: list[str] = []
        if await self._git("rev-parse", "--verify", "HEAD", on_lines=commit.extend) and commit:
            self._known.commit = encodable(commit[0])
            self._send()
            has_changes = set[bool]()
            status = "status", "--porcelain", "--untracked-files=no"
            if await self._git(*status, on_lines=lambda lines: has_changes.add(bool(lines))):
                self._known.is_dirty = any(has_changes)
                self._send()

    async def _git(self, *words: str, on_lines: Callable[[list[str]], None]) -> bool:
        try:
            return await self._runner.run(Program([*_GIT, *words]), on_lines, limits.GIT_SECONDS) == 0
        except OSError:  # There is no git.
            return False

    def hear_loaded(self, loaded: Any) -> None:
        """It comes from the user's process, and may be wrong."""
        known = self._known
        before = known.python, len(known.packages)
        with contextlib.suppress(*WRONG_DATA):
            known.python = loaded["python"] or known.python
            for name, _, version in loaded["modules"]:
                if version and name != "__main__" and len(known.packages) < limits.RECORDED_PACKAGES:
                    known.packages[name] = version
        if (known.python, len(known.packages)) != before:
            self._send()

    def _send(self) -> None:
        if self._link:
            self._link.tell_seen(pb.Seen(provenance=self._known))
