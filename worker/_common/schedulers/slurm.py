"""Slurm. A batch script also has SLURM_PROCID, but only the tasks of a real step are workers."""

from worker._common import hostlist
from worker._common.schedulers import mpi
from worker._common.schedulers.found import Discovery, Identity, numbered, on_first_host, reading, variable

_LAST_REAL_STEP = 0xFFFFFFF0


def find() -> Discovery | None:
    source = "SLURM_STEP_NODELIST" if step() and variable("SLURM_STEP_NODELIST") else "SLURM_JOB_NODELIST"
    if not variable(source):
        return None
    with reading(source):
        return on_first_host(source, hostlist.expand(variable(source))[0])


def identity() -> Identity | None:
    return numbered("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") if step() else None


def step() -> str | None:
    """The id of the step that started all the workers. Open MPI's own step leaves out its first node."""
    id_ = variable("SLURM_STEP_ID")
    is_real = id_.isdecimal() and int(id_) <= _LAST_REAL_STEP and variable("SLURM_STEP_NUM_TASKS")
    return id_ if is_real and not mpi.open_mpi() else None
