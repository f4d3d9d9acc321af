"""LeaderWorkerSet, JobSet and Indexed Job. Only the first tells a pod the group's size and leader."""

import re
import socket

from worker._common.schedulers.found import Discovery, TaskIdentity, number, numbered, on_first_host, reading, variable

_LEADER = "LWS_LEADER_ADDRESS"


def find() -> Discovery | None:
    with reading(_LEADER):
        return on_first_host(_LEADER, variable(_LEADER)) if variable(_LEADER) else None


def identity() -> TaskIdentity | None:
    if member := numbered("LWS_WORKER_INDEX", "LWS_GROUP_SIZE"):
        return member
    if (pod := number("JOB_COMPLETION_INDEX")) is None:
        return None
    # In a JobSet, pod indexes repeat in each Job, and a pod is named SET-GROUP-JOB-POD.
    hostname = (variable("HOSTNAME") or socket.gethostname()).partition(".")[0]
    name = re.fullmatch(rf".+-.+-([0-9]+)-{pod}", hostname)
    job = variable("JOB_INDEX") or (name[1] if name and len(name[1]) <= 4 else "")
    # Those ids repeat in each GROUP. With hostNetwork, a pod has its node's name, and even JOB is unknown.
    return TaskIdentity(f"{job}-{pod}" if job else str(pod), None, scope=hostname[:100])
