"""torchrun, Open MPI, MPICH, and LSF's jsrun. They number their processes, and name no hosts."""

from worker._common.schedulers.found import TaskIdentity, numbered, variable

_OF_INNER_LAUNCHERS = ("MPI_LOCALRANKID", "FLUX_TASK_RANK")


def identity() -> TaskIdentity | None:
    return _torchrun() or open_mpi() or _pmi() or numbered("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")


def _torchrun() -> TaskIdentity | None:
    """RANK and WORLD_SIZE alone prove nothing: too many programs use those names."""
    return numbered("RANK", "WORLD_SIZE") if variable("TORCHELASTIC_RUN_ID") or variable("LOCAL_RANK") else None


def open_mpi() -> TaskIdentity | None:
    return numbered("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")


def _pmi() -> TaskIdentity | None:
    """`srun --mpi=pmi2` sets these too, and shells and later jobs inherit them. Slurm's own variables tell more."""
    is_slurms = variable("PMI_JOBID") and variable("SLURM_JOB_ID") and not any(map(variable, _OF_INNER_LAUNCHERS))
    return None if is_slurms else numbered("PMI_RANK", "PMI_SIZE")
