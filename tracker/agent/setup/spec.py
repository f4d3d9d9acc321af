"""What to run on this machine, and how."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tracker.agent.machine import gpus
from tracker.agent.setup.flags import LaunchFlags
from tracker_proto import limits
from tracker_proto.addresses import split_list
from worker._common import machine
from worker._common.timeouts import on_wire
from worker._common.variables import read

_TOOLS_RECEIPTS = ("pipx_metadata.json", "uv-receipt.toml")
_DEBUG_WAIT = 600.0
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")


@dataclass(frozen=True)
class WorkerSpec:
    """The launcher's flags, and what follows from them on this machine."""

    command: Sequence[str]
    seats: int
    flags: LaunchFlags
    restart_args: Sequence[str] = ()
    is_requeued: bool = False
    """Slurm has run this job before. It is found out only for `restart_args`."""
    is_warm: bool = False
    preload: Sequence[str] = ()
    role: str = "default"
    debug_wait: float | None = None
    """None unless its ranks may be debugged. 0 is no limit."""
    is_remote: bool = False
    """Its stderr leads to the launcher that hosts the tracker, which tells the job's story itself."""

    @property
    def takes_slurms_grace(self) -> bool:
        return "grace" not in self.flags.given and bool(read("SLURM_JOB_ID"))

    @property
    def shows_plain_lines(self) -> bool:
        """No pipeline or format changes them on their way to the console."""
        return not self.flags.tracker.log_pipeline and self.flags.tracker.log_format == "text"

    @property
    def hides_lines(self) -> bool:
        return any(self.is_quiet(rank, stream) for rank in range(self.seats) for stream in (1, 2))

    def is_quiet(self, local_rank: int, stream: int) -> bool:
        """As under torchrun, a stream stays off the console if it is only redirected, or its rank is filtered out."""
        flags, key = self.flags, str(local_rank)
        redirected, teed = (streams.get(key, streams.get("", 0)) for streams in (flags.redirects, flags.tee))
        return bool(stream & redirected & ~teed or (flags.shown_ranks and local_rank not in flags.shown_ranks))


def make_spec(words: Sequence[str], flags: LaunchFlags, slots: int) -> WorkerSpec:
    """`slots` is the number of processes if -n does not say. Raises ValueError."""
    modules = split_list(flags.preload)
    if bad := [name for name in modules if not all(part.isidentifier() for part in name.split("."))]:
        raise ValueError(f"--preload takes the names of modules, as in torch,transformers; not {bad[0]!r}")
    is_warm = bool(flags.warm or modules)
    if is_warm and flags.no_probe:
        raise ValueError("--warm parks processes through the probe; leave out --no-probe")
    seats = gpus.count_processes(flags.procs) if isinstance(flags.procs, str) else flags.procs or slots
    if flags.virtual_local_rank and (visible := machine.visible_gpus()) is not None and len(visible) < seats:
        raise ValueError(f"--virtual-local-rank gives each of {seats} processes a GPU, but {len(visible)} are visible")
    try:
        restart_args = shlex.split(flags.restart_args)
    except ValueError as error:
        raise ValueError(f"--restart-args is split as a shell would, and cannot be: {str(error).lower()}") from None
    if restart_args and _drops_arguments(words):
        raise ValueError(
            f"--restart-args would not reach the program within `{words[0]} -c`. Write it as in "
            """sh -c 'python train.py "$@"' sh, where the last word is the shell's $0"""
        )
    limits.check_name("--role", flags.role)
    return WorkerSpec(
        _complete(words, flags),
        seats,
        flags,
        restart_args=restart_args,
        is_requeued=bool(restart_args) and _is_requeued(),
        is_warm=is_warm,
        preload=modules,
        role=flags.role or ("sidecar" if flags.sidecar else WorkerSpec.role),
        debug_wait=_debug_wait(flags),
    )


def _drops_arguments(words: Sequence[str]) -> bool:
    """A shell takes the first word after its script for its own name, and passes on the others only if it is told."""
    if os.path.basename(words[0]) not in _SHELLS:
        return False
    for place, word in enumerate(words[1:], 1):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word):
            script, *rest = words[place + 1 :] or [""]
            return not re.search(r"\$\{?[@*\d]" if rest else r"\$\{?0", script)
        if not (word.startswith("-") or words[place - 1].endswith("o")):  # A file, with flags of its own.
            break
    return False


def _debug_wait(flags: LaunchFlags) -> float | None:
    if flags.debug and flags.no_probe:
        raise ValueError("--debug reaches the ranks through the probe; leave out --no-probe")
    if flags.debug_wait is not None and not flags.debug:
        raise ValueError("--debug-wait is how long a rank waits for a debugger; add --debug")
    return on_wire(_DEBUG_WAIT if flags.debug_wait is None else flags.debug_wait) if flags.debug else None


def _is_requeued() -> bool:
    """The variable may be inherited from the job that has submitted this one, so Slurm is asked if it can be."""
    if not read("SLURM_JOB_ID") or read("SLURM_RESTART_COUNT") in ("", "0"):
        return False
    from tracker import scontrol

    try:
        return scontrol.look().restarts > 0
    except scontrol.SlurmError:
        return True


def _complete(words: Sequence[str], flags: LaunchFlags) -> list[str]:
    """Puts Python before a script. torchrun does so even if the script could run by itself."""
    program, no_python = words[0], flags.no_python and not flags.run_path
    if flags.module and no_python:
        raise ValueError("-m runs a module with Python, and --no-python runs a program without; give one")
    if flags.module:
        return [_python(), "-u", "-m", *words]
    is_script = program.lower().endswith(".py") and os.path.isfile(program)
    if is_script and not no_python and (flags.is_torchruns or not _can_run_itself(program)):
        return [_python(), "-u", *words]
    if shutil.which(program):
        return list(words)
    if flags.is_torchruns and not no_python and os.path.exists(program):
        return [_python(), "-u", *words]
    if len(program.split()) > 1 and shutil.which(program.split()[0]):
        raise ValueError(f"There is no program {program!r}; give the command without quotes around it")
    if os.path.isfile(program):
        quoted = shlex.quote(program)
        raise ValueError(f"{program} is not executable, or not on PATH; put its interpreter first: python {quoted}")
    raise ValueError(
        f"There is no {'script' if program.endswith('.py') else 'program'} {program!r}; check its spelling and PATH"
    )


def _can_run_itself(script: str) -> bool:
    if not (path := shutil.which(script)):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def _python() -> str:
    """Our own, as with torchrun, unless we were installed as a tool, apart from the user's packages."""
    is_tool = any(os.path.exists(os.path.join(sys.prefix, receipt)) for receipt in _TOOLS_RECEIPTS)
    python = read("PYTHON_EXEC") or (is_tool and (shutil.which("python") or shutil.which("python3"))) or sys.executable
    if not shutil.which(python):
        raise ValueError(f"PYTHON_EXEC names no program: {python!r}")
    return python
