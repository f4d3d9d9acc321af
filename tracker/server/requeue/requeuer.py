"""Ends a run in time, and has Slurm requeue the job. It runs beside the tracker, so a job is requeued once."""

import asyncio
import contextlib
import hashlib
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path

import tenacity

from tracker import scontrol
from tracker.core.model.notices import Ended, Notice
from tracker.options import Options, Requeue
from tracker.records import events, folder
from tracker.records.events import Outcome
from tracker.scontrol import SlurmError, SlurmJob
from tracker.server.requeue import policy
from tracker.server.requeue.policy import Verdict
from tracker.tasks import first_of, in_thread
from tracker.telling.describe import Words
from tracker.telling.record import Recorder
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import secrets
from worker._common.console import say
from worker._common.variables import read

_LOOK_SECONDS = 300.0  # An administrator may change the limit.
_LOOK_AGAIN_SECONDS = 10.0
_SAVING_LOOK_SECONDS = 5.0  # Well within Slurm's usual KillWait.
_LAST_SECONDS = 2.0
_persistently = tenacity.retry(
    retry=tenacity.retry_if_exception_type(SlurmError),
    wait=tenacity.wait_exponential(0.5),
    stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(15),
    reraise=True,
)


class Requeuer:
    """It is a sink before the record's, since the job's end is no end if the job is requeued."""

    def __init__(self, options: Options, terms: Requeue) -> None:
        self.earlier_id = ""
        """Set if this run continues a job that Slurm has requeued."""
        self.reached = pb.Steps()
        """How far that job had come."""
        self._options = options
        self._terms = terms
        # Both stand in until Slurm has answered.
        self._name = scontrol.job_id()
        self._run = int(run) if (run := read("SLURM_RESTART_COUNT")).isdecimal() else 0
        self._has_looked = False
        self._grace_began_at: float | None = None
        # One batch script may run several jobs of ours.
        names = read("SLURM_CLUSTER_NAME"), scontrol.job_id(), secrets.hide(options._command)[0]
        self._key = hashlib.sha256(ascii(names).encode()).hexdigest()[:16]
        self._is_own_timing = self._was_stopped_on_purpose = False
        self._held: tuple[Ended, Words] | None = None
        self._has_ended = asyncio.Event()
        self._outcome: asyncio.Future[tuple[bool, str]] | None = None

    def read_earlier_runs(self) -> None:
        """It may block."""
        with contextlib.suppress(SlurmError):
            self._look()
        if not self._run:
            return
        found = folder.entries()
        if self._options.log_dir:
            found += folder.copies_in(Path(self._options.log_dir).expanduser(), lambda damage: None)
        if earlier := next((one for one in found if one.first.get("requeue_key") == self._key), None):
            self.earlier_id = earlier.first["id"]
            with contextlib.suppress(OSError, ValueError, TypeError):
                self.reached = policy.reached(events.read(earlier.path)[0])

    def stand_before(self, recorder: Recorder) -> "Requeuer":
        self._recorder = recorder
        recorder.facts |= {"requeue_key": self._key, "slurm_job": self._name, "run": self._run}
        return self

    def tell(self, notice: Notice, words: Words) -> None:
        if isinstance(notice, Ended):
            self._has_ended.set()
            if self._outcome or self._may_be_slurms_doing(notice.ending):
                self._held = notice, words
                return
        self._recorder.tell(notice, words)

    async def keep_watch(self, wind_down: Callable[[str], None], stopping: asyncio.Event) -> None:
        if await first_of(self._await_time(), stopping.wait(), self._has_ended.wait()) and not stopping.is_set():
            self._is_own_timing = True
            wind_down("ahead of Slurm's time limit")
        elif not self._got_sigterm:
            self._was_stopped_on_purpose = stopping.is_set()
            return
        if await first_of(self._await_slurms_end(), self._has_ended.wait()) and not self._has_ended.is_set():
            self._outcome = in_thread(self._decide)

    async def settle(self) -> None:
        """Call it once the ranks' lines are written. Slurm ends every process of a job that it requeues."""
        if not self._held:
            return
        (ended, words), self._held = self._held, None
        is_requeued, text = await (self._outcome or in_thread(self._decide))
        say(text)
        sentence = Words(text).sentence
        if is_requeued:
            self._recorder.end("requeued", sentence, Outcome.REQUEUED)
        else:
            self._recorder.tell(ended, Words(f"{words.text}. {sentence}"))

    @property
    def _got_sigterm(self) -> bool:
        return signal.SIGTERM in self._terms.signals

    def _may_be_slurms_doing(self, ending: pb.Down) -> bool:
        """Slurm signals every process at once, so a rank or another launcher may be the first to show it."""
        if ending.HasField("failure"):
            return ending.failure.status == -signal.SIGTERM
        is_ours = self._is_own_timing or (self._got_sigterm and not self._was_stopped_on_purpose)
        return ending.HasField("stopped") and is_ours

    async def _await_time(self) -> None:
        """The last look is at the very moment, and the time is kept even if Slurm no longer answers."""
        due_at, said = math.inf, set[str]()
        while True:
            pause, trouble = _LOOK_SECONDS, ""
            try:
                job = await asyncio.wait_for(in_thread(self._look), 2 if due_at <= time.monotonic() else None)
                due_at, trouble = time.monotonic() + policy.seconds_to_work(job, self._terms.grace), _obstacle(job)
            except (SlurmError, asyncio.TimeoutError) as error:
                if due_at == math.inf:
                    pause, trouble = _LOOK_AGAIN_SECONDS, f"does not know the time limit yet: {error}"
            if trouble and trouble not in said:
                said.add(trouble)
                say(f"warning: --requeue {trouble}")
            if (left := due_at - time.monotonic()) < 1:  # Slurm counts whole seconds.
                return
            await asyncio.sleep(min(left, pause))

    async def _await_slurms_end(self) -> None:
        """While the ranks save, a requeue would cut their time to KillWait. After Slurm's SIGKILL it is too late."""
        while True:
            left = math.inf
            with contextlib.suppress(SlurmError):
                job = await in_thread(self._look)
                if not job.is_running or (left := job.ends_at - time.time()) <= _LAST_SECONDS:
                    return
            await asyncio.sleep(min(left - _LAST_SECONDS, _SAVING_LOOK_SECONDS))

    def _look(self) -> SlurmJob:
        """Blocks. Raises SlurmError."""
        job = scontrol.look()
        if not self._has_looked and job.is_running:  # Any later count may already be that of the next run.
            self._run = job.restarts
        self._name, self._has_looked = job.name, True
        if job.is_in_grace:
            self._grace_began_at = job.preempted_at
        return job

    def _decide(self) -> tuple[bool, str]:
        """Whether the job will run again, and words for that. It blocks."""
        name = f"Slurm's job {self._name}"
        is_in_vain = policy.is_in_vain(self._recorder.events, self._run)
        try:
            verdict = self._requeue_if_due(is_in_vain)
        except SlurmError as error:
            return False, f"{name} cannot be requeued: {error}"
        if verdict.needs_requeue and is_in_vain:
            return False, (
                f"{name} is not requeued, since it has been {limits.FRUITLESS_REQUEUES} times with no step gained; "
                "check that it resumes from a checkpoint, and that its steps are seen (--progress)"
            )
        is_requeued = verdict.needs_requeue or verdict is Verdict.ALREADY_REQUEUED
        return is_requeued, f"{name} is {'' if is_requeued else 'not '}requeued: {verdict.value}"

    @_persistently
    def _requeue_if_due(self, is_in_vain: bool) -> Verdict:
        """Each attempt looks afresh: the job may have been cancelled since, or a lost answer may have been yes."""
        job = self._look()
        verdict = policy.judge(job, self._run, self._is_own_timing, self._grace_began_at)
        if verdict.needs_requeue and not is_in_vain:
            scontrol.requeue(job)
            if job.is_running and self._was_left_alone():
                return self._requeue_if_due(is_in_vain)
        return verdict

    def _was_left_alone(self) -> bool:
        """Slurm also says yes for a job that has stopped running since the look, as by `scancel`."""
        with contextlib.suppress(SlurmError):
            job = self._look()
            return not job.is_running and job.restarts <= self._run
        return False


def _obstacle(job: SlurmJob) -> str:
    if not job.is_batch:
        return "can only end this job in time, since Slurm requeues none but batch jobs; submit it with sbatch"
    return "" if job.allows_requeue else "can only end this job in time, unless it is submitted with `sbatch --requeue`"
