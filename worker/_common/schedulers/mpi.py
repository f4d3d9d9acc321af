"""Open MPI, MPICH, and LSF's jsrun."""

from worker._common.schedulers.found import Identity, numbered, variable

_OF_INNER_LAUNCHERS = ("MPI_LOCALRANKID", "FLUX_TASK_RANK")


def open_mpi() -> Identity | None:
    return numbered("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")


def identity() -> Identity | None:
    return open_mpi() or _pmi() or numbered("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")


def _pmi() -> Identity | None:
    """`srun --mpi=pmi2` sets these too, and shells and later jobs inherit them. Slurm's own variables tell more."""
    is_slurms = variable("PMI_JOBID") and variable("SLURM_JOB_ID") and not any(map(variable, _OF_INNER_LAUNCHERS))
    return None if is_slurms else numbered("PMI_RANK", "PMI_SIZE")
