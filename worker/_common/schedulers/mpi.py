"""Open MPI, MPICH, and LSF's jsrun."""

from worker._common.schedulers.found import Identity, numbered


def open_mpi() -> Identity | None:
    return numbered("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")


def identity() -> Identity | None:
    return open_mpi() or numbered("PMI_RANK", "PMI_SIZE") or numbered("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")
