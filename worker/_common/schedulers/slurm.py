"""Slurm. A batch script and an interactive shell also have SLURM_PROCID, but only a real step's tasks are workers."""

import contextlib
import dataclasses
import os
import re

from worker._common import hostlist
from worker._common.files import read_or_empty
from worker._common.schedulers import launchers
from worker._common.schedulers.found import (
    Allocation,
    Discovery,
    TaskIdentity,
    number,
    numbered,
    on_first_host,
    reading,
    variable,
)

_LAST_REAL_STEP = 0xFFFFFFF0


def find() -> Discovery | None:
    source = "SLURM_STEP_NODELIST" if step() and variable("SLURM_STEP_NODELIST") else "SLURM_JOB_NODELIST"
    if not variable(source):
        return None
    with reading(source):
        hosts, job = _nodes(source), variable("SLURM_JOB_ID")
        return on_first_host(source, hosts[0], allocation=Allocation(hosts, job=job and f"{job}.{step() or ''}"))


def identity() -> TaskIdentity | None:
    task = numbered("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") if step() else None
    if task and variable("SLURMD_NODENAME") and (local := number("SLURM_LOCALID")) is not None:
        return dataclasses.replace(task, node=(variable("SLURMD_NODENAME"), local))
    return task


def step() -> str | None:
    """The id of the step that started all the workers. Open MPI's own step leaves out its first node."""
    id_ = variable("SLURM_STEP_ID")
    is_real = id_.isdecimal() and int(id_) <= _LAST_REAL_STEP and variable("SLURM_STEP_NUM_TASKS")
    if not is_real or launchers.open_mpi() or _is_in_interactive_shell() or _is_in_batch_script():
        return None
    return id_


def _is_in_batch_script() -> bool:
    """sbatch copies the SLURM_STEP_* of a task that submits a job, and Slurm does not clear them in the new job.

    Each sign of that can be hidden, as by a container or by a /proc that shows no process of root's, so any will do.
    """
    node = variable("SLURMD_NODENAME")
    with contextlib.suppress(ValueError):
        if node and node not in _nodes("SLURM_STEP_NODELIST") and node in _nodes("SLURM_JOB_NODELIST"):
            return True
    parent = re.search(r"^PPid:\s*(\d+)", read_or_empty(f"/proc/{variable('SLURM_TASK_PID')}/status"), re.MULTILINE)
    title = read_or_empty(f"/proc/{parent[1]}/cmdline") if parent else ""
    is_batch_step = title.startswith(f"slurmstepd: [{variable('SLURM_JOB_ID')}.batch")
    return is_batch_step or "/step_batch" in read_or_empty("/proc/self/cgroup")


def _nodes(name: str) -> list[str]:
    return hostlist.expand(variable(name))


def _is_in_interactive_shell() -> bool:
    """`srun --pty bash` gives its task 0 a terminal. An inner srun inherits the variable, but its tasks have none."""
    task = variable("SLURM_TASK_PID")
    if not variable("SLURM_PTY_PORT") or variable("SLURM_PROCID") != "0" or task == str(os.getpid()):
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True
