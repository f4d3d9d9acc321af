"""AWS Batch's multi-node jobs, and SageMaker's training jobs."""

import json
import socket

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

_MAIN_ADDRESS, _SAGEMAKERS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS", "SM_HOSTS"
VARIABLES = (_MAIN_ADDRESS, _SAGEMAKERS)


def find() -> Discovery | None:
    if task := _batch_task():
        # The main node alone is not told its address.
        source, first = _MAIN_ADDRESS, variable(_MAIN_ADDRESS) or ("localhost" if task.is_first else "")
        workers, job = [], variable("AWS_BATCH_JOB_ID").partition("#")[0]
    elif workers := _sagemakers_hosts():
        source, first, job = _SAGEMAKERS, workers[0], variable("TRAINING_JOB_NAME")
    else:
        return None
    with reading(source):
        allocation = Allocation(workers or [first], task_0_is_first=True, job=job, shares_no_home=True)
        return on_first_host(source, first, workers, allocation)


def identity() -> TaskIdentity | None:
    if hosts := _sagemakers_hosts():
        own = variable("SM_CURRENT_HOST") or socket.gethostname()
        return TaskIdentity(str(hosts.index(own)), len(hosts), _SAGEMAKERS) if own in hosts else None
    return _batch_task()


def _batch_task() -> TaskIdentity | None:
    """Counted from the main node, which need not be node 0."""
    if not (node := numbered("AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES")) or not node.size:
        return None
    index = (int(node.task_id) - (number("AWS_BATCH_JOB_MAIN_NODE_INDEX") or 0)) % node.size
    return TaskIdentity(str(index), node.size, node.source)


def _sagemakers_hosts() -> list[str]:
    if not variable(_SAGEMAKERS):
        return []
    with reading(_SAGEMAKERS):
        try:
            hosts = json.loads(variable(_SAGEMAKERS))
        except RecursionError:
            hosts = None
        if not (isinstance(hosts, list) and all(isinstance(host, str) for host in hosts)):
            raise ValueError('it must be a JSON list, as in ["algo-1", "algo-2"]')
    return hosts
