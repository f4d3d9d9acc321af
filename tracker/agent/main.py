"""`tracker run` from its start to its exit: makes the plan, hosts the tracker if it should, and runs the agent."""

import contextlib
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tracker.agent import provenance
from tracker.agent.agent import Agent
from tracker.agent.machine import cgroups, numa
from tracker.agent.setup import surroundings, variables
from tracker.agent.setup.flags import LaunchFlags
from tracker.agent.setup.plan import Plan, make_plan
from tracker.agent.system import terminal
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Program, Runner, run_now
from tracker.options import Requeue
from tracker.signals import Signalled
from tracker_proto import reasons
from tracker_proto.errors import Rejected
from worker._client.target import Target
from worker._common import console
from worker._common.console import say
from worker._common.settings import DECLARED, check_all
from worker._common.text import count

if TYPE_CHECKING:  # A launcher that only joins loads no server.
    from tracker.agent.courier import LaunchCourier
    from tracker.agent.hosting import HostedTracker
    from tracker.agent.remote import RemoteLaunchers

_LONGEST_FOLDER = 60  # A socket's whole path must fit in about a hundred bytes.
_SCANCEL_SECONDS = 30.0
# After any other refusal, the tracker knows that the launcher will not come, or has no use for it.
_KEEP_THE_OTHERS_WAITING = (
    reasons.UNAUTHENTICATED,
    reasons.WRONG_JOB,
    reasons.VERSION,
    reasons.SIZE_MISMATCH,
    reasons.DUPLICATE,
)


def run(words: Sequence[str], flags: LaunchFlags, typed: Sequence[str], courier: "LaunchCourier | None" = None) -> int:
    """Returns the exit status. Raises Signalled, or ValueError for what the user must change.

    `typed` is the whole command line, for the record.
    """
    surroundings.forget_outer_job()
    line = provenance.line_of(typed, os.environ)
    added = variables.apply(flags.env)
    check_all()
    flags.check_requeue()
    if flags.serve and flags.address is not None:
        raise ValueError("--serve hosts the tracker, and --address joins another; give one")
    listed, source = flags.listed_hosts()
    around = surroundings.gather([host.name for host in listed], source, flags.has_address)
    if not flags.ssh:
        return _launch_or_end_step(replace(make_plan(words, flags, listed, around), line=line), courier)
    from tracker.agent import remote

    plan, remotes = remote.plan_first(words, flags, listed, around, added, line, courier)
    return _launch(plan, courier, remotes)


def run_from_stdin(started_by: str) -> int:
    """The far end of --ssh."""
    from tracker.agent import remote

    return _launch(*remote.plan_far(started_by))


def _launch_or_end_step(plan: Plan, courier: "LaunchCourier | None") -> int:
    """A tracker must not end its job for a caller that it has refused. Slurm knows that this one is the job's own."""
    try:
        return _launch(plan, courier)
    except Rejected as refusal:
        if not (plan.needed_by_step and refusal.reason in _KEEP_THE_OTHERS_WAITING):
            raise
        say(str(refusal))
    say(f"ending Slurm's step {plan.needed_by_step}, because its group cannot form without this launcher")
    console.drain()
    try:
        status = run_now(Program(["scancel", "--signal=TERM", plan.needed_by_step]), lambda _: None, _SCANCEL_SECONDS)
    except Signalled:  # This launcher is one of the step's tasks.
        status = 0
    except OSError:
        status = None
    if status not in (0, -signal.SIGTERM):  # So is scancel, which may get the signal first.
        say("scancel has failed, so the others wait until --timeout; give srun --kill-on-bad-exit to end them at once")
    return 1


def _launch(plan: Plan, courier: "LaunchCourier | None", remotes: "RemoteLaunchers | None" = None) -> int:
    """With `remotes`, this machine may have no seats of its own."""
    spec = plan.spec
    if spec.flags.sidecar and plan.is_private:
        raise ValueError("--sidecar serves another launcher's ranks, and this job has none; give --address or --serve")
    if plan.tracker.heartbeat_timeout is not None:
        DECLARED["heartbeat_timeout"].var.set(plan.tracker.heartbeat_timeout)
    if (cores := cgroups.bound_cores()) < min(spec.seats, os.cpu_count() or 1):
        say(
            f"warning: {spec.seats} ranks share {count(cores, 'CPU')}, to which this launcher is bound; "
            "give mpirun --bind-to none, or srun --cpus-per-task"
        )
    plan.tracker._command = courier.title if courier else shlex.join(spec.command)
    topology = numa.of_this_machine() if spec.seats and spec.flags.numa_binding else None
    loop = Loop()
    plan.tracker._requeue = Requeue(spec.flags.grace, loop.signals) if spec.flags.requeue else None
    agent: Agent | None = None

    def redial() -> None:
        if agent:
            agent.redial()

    with (
        _private_folder() as folder,
        terminal.restoring_modes(),
        Runner(loop, folder) as runner,
        _tracker(plan, folder, redial) as (hosted, target),
    ):
        if courier:
            courier.offer(folder)
        agent = Agent(loop, runner, plan, folder, target, hosted, topology, courier) if spec.seats else None
        if remotes and hosted:
            status = loop.run(remotes.run_beside(agent, loop, runner, hosted))
        else:
            assert agent is not None
            status = loop.run(agent.run())
        if loop.signals:
            raise Signalled(loop.signals[0])
    if courier and hosted:
        courier.ending, courier.hosts = hosted.ending, hosted.hosts
    return 1 if not status and hosted and hosted.has_lost_output else status


@contextlib.contextmanager
def _tracker(plan: Plan, folder: str, on_move: Callable[[], None]) -> Iterator[tuple["HostedTracker | None", Target]]:
    """The one that this launcher hosts, if it does, and the one that it joins."""
    hosted, target = _host(plan, folder, on_move) if plan.hosts_tracker else (None, plan.joins)
    assert target is not None
    try:
        yield hosted, target
        if hosted:
            hosted.wait_until_closed()
    except Signalled as signalled:
        if hosted:
            hosted._stop(f"by {signal.Signals(signalled.number).name}", hurry=True)
        raise
    finally:
        if hosted:
            hosted.stop()


def _host(plan: Plan, folder: str, on_move: Callable[[], None]) -> tuple["HostedTracker | None", Target | None]:
    from tracker.agent.hosting import HostedTracker, StandbyTracker
    from tracker.logs.render import PrefixedLines
    from tracker.server.listen import PortTaken

    options = plan.tracker
    options._hides_lines, options._is_private = plan.spec.hides_lines, plan.is_private
    if options._hides_lines and not (options.log_dir or options.log_file):
        options.log_dir = _folder_for_hidden_lines()
    if plan.line_prefix and options.log_format == "text":
        options._prefixed_lines = PrefixedLines(plan.line_prefix, plan.spec.role)
    hosted = StandbyTracker(options, folder, plan.defers, on_move) if plan.stands_by else HostedTracker(options)
    try:
        return hosted, hosted.start()
    except BaseException as error:
        hosted._stop("by a signal", hurry=True)
        if not (isinstance(error, PortTaken) and plan.joins):
            raise
    plan.join.place, plan.is_patient = 0, False  # Whatever holds the port is there already.
    return None, plan.joins


def _folder_for_hidden_lines() -> str:
    """As under torchrun. The kept log may have only the start and the end of them."""
    try:
        folder = tempfile.mkdtemp(prefix="tracker-logs-")
    except OSError as error:
        raise ValueError(f"The lines that stay off the console need a folder ({error}); give --log-dir") from None
    say(f"the lines that stay off the console are in {folder}; --log-dir chooses another folder")
    return folder


@contextlib.contextmanager
def _private_folder() -> Iterator[str]:
    try:
        base = tempfile.gettempdir()
        folder = tempfile.mkdtemp(prefix="tracker-", dir=base if len(os.fsencode(base)) <= _LONGEST_FOLDER else "/tmp")
    except OSError as error:
        say(f"warning: no probes, because no local socket can be made ({error}); set TMPDIR to a writable folder")
        folder = ""
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
