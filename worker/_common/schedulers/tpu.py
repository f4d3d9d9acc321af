"""The TPU variables list one slice's workers. Their ports belong to the TPU runtime."""

import re
import socket

from tracker_proto.addresses import as_ip, parse_address, split_list
from tracker_proto.errors import DiscoveryError
from worker._common import address_file
from worker._common.schedulers.found import (
    Allocation,
    Discovery,
    TaskIdentity,
    number,
    on_first_host,
    reading,
    variable,
)

_PATH = "TPU_PROCESS_ADDRESSES_PATH"
VARIABLES = (_PATH, "TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
_COORDINATOR = "MEGASCALE_COORDINATOR_ADDRESS"
_VMS_NAME = re.compile(r"t1v-n-[0-9a-f]+-w-([0-9]+)(?:\.|$)")


def find() -> Discovery | None:
    if not (source := _source()):
        return None
    workers = _workers(source)
    if (number("MEGASCALE_NUM_SLICES") or 1) > 1 and variable(_COORDINATOR):
        with reading(_COORDINATOR):  # Each slice has its own first host, but all need the same tracker.
            return on_first_host(_COORDINATOR, variable(_COORDINATOR), workers)
    hosts = [_host(worker) for worker in workers]
    return on_first_host(source, hosts[0], workers, Allocation(hosts, is_one_each=True, task_0_is_first=True))


def identity() -> TaskIdentity | None:
    source = _source()
    if not source or (index := number("TPU_WORKER_ID")) is None:
        return None
    size = len(_workers(source))
    slices, slice_id = number("MEGASCALE_NUM_SLICES") or 1, number("MEGASCALE_SLICE_ID")
    if size == slices == 1:  # That says nothing: several such hosts, or processes of one, may make up the job.
        return None
    if not 0 <= index < size:
        raise DiscoveryError(f"TPU_WORKER_ID={index} does not fit the {size} workers in {source}")
    if slices == 1:
        return TaskIdentity(str(index), size, source)
    if slice_id is None:
        return None
    return TaskIdentity(str(slice_id * size + index), slices * size, f"{source} and MEGASCALE_NUM_SLICES")


def unlisted_peers() -> str:
    """Outside GKE, only the metadata server lists a slice's hosts. A VM's name still ends in its number."""
    named = _VMS_NAME.match(socket.gethostname())
    if not (index := (variable("TPU_WORKER_ID") or (named[1] if named else "")).lstrip("0")):
        return ""
    return (
        f"this is worker {index} of a TPU slice, but no variable lists the slice's hosts, so each would train alone; "
        "for one world, give all of them the same --hosts and TRACKER_TOKEN"
    )


def _source() -> str | None:
    """None where the list is of only a part of the job, and something else knows the whole."""
    if not (source := next(filter(variable, VARIABLES), None)) or (number("MEGASCALE_NUM_SLICES") or 1) > 1:
        return source
    group, slurms = number("LWS_GROUP_SIZE") or 1, number("SLURM_STEP_NUM_TASKS") or 1
    size = len(_workers(source))
    is_part = group > size + 1 or (size == 1 and max(group, slurms) > 1)  # A group's leader need have no TPU.
    return None if is_part else source


def _host(worker: str) -> str:
    """From `host`, `host:port`, or `host:port:address`."""
    first, *rest = worker.split(":", 2)
    has_address = len(rest) == 2 and rest[0].isdecimal() and not as_ip(worker) and not first.startswith("[")
    return parse_address(first if has_address else worker).host


def _workers(source: str) -> list[str]:
    text = address_file.read_text(variable(source)) if source == _PATH else variable(source)
    with reading(source):
        workers = split_list(text)
        for worker in workers or [text]:
            _host(worker)
    return workers
