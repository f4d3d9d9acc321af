"""PBS and LSF. Each lists the job's hosts, once for every slot, and starts the script on the first alone."""

from worker._common.schedulers.found import Allocation, Discovery, on_first_host, reading, variable

VARIABLES = ("PBS_NODEFILE", "LSB_MCPU_HOSTS", "LSB_DJOB_HOSTFILE")


def find() -> Discovery | None:
    if not (source := next(filter(variable, VARIABLES), None)):
        return None
    from worker._common import hostfile  # Few workers need it.

    with reading(source):
        listed = hostfile.parse(variable(source)) if source == "LSB_MCPU_HOSTS" else hostfile.read(variable(source))
    hosts = [host.name for host in listed]
    job = variable("PBS_JOBID") or f"{variable('LSB_JOBID')}.{variable('LSB_JOBINDEX')}".strip(".")
    is_spawned = _is_pbs_task() or variable("LSF_PM_TASKID")
    allocation = Allocation(hosts, is_one_each=True, job=job, may_be_batch_script=not is_spawned)
    return on_first_host(source, hosts[0], hosts, allocation)


def unlisted_peers() -> str:
    """OpenPBS gives PBS_NODEFILE to the job's script, and not always to the tasks that pbsdsh starts."""
    if not (_is_pbs_task() and variable("PBS_JOBID")):
        return ""
    return (
        "this task of PBS has no PBS_NODEFILE, so it would train alone; for one world, add "
        '--hosts "$(paste -sd, $PBS_NODEFILE)" in the job script, or use --ssh in place of pbsdsh'
    )


def _is_pbs_task() -> bool:
    """Tasks are numbered on from the script, which is task 1. OpenPBS pads the number with zeros."""
    return variable("PBS_TASKNUM").lstrip("0") not in ("", "1")
