"""The TPU variables list one slice's workers. Their ports belong to the TPU runtime."""

from tracker_proto.addresses import parse_address, split_list
from tracker_proto.errors import DiscoveryError
from worker._common import address_file
from worker._common.schedulers.found import Discovery, Identity, number, on_first_host, reading, variable

_PATH = "TPU_PROCESS_ADDRESSES_PATH"
VARIABLES = (_PATH, "TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
_COORDINATOR = "MEGASCALE_COORDINATOR_ADDRESS"


def find() -> Discovery | None:
    if not (source := _source()):
        return None
    workers = _workers(source)
    if (number("MEGASCALE_NUM_SLICES") or 1) > 1 and variable(_COORDINATOR):
        with reading(_COORDINATOR):  # Each slice has its own first host, but all need the same tracker.
            return on_first_host(_COORDINATOR, variable(_COORDINATOR), workers)
    return on_first_host(source, workers[0], workers)


def identity() -> Identity | None:
    source = _source()
    if not source or (index := number("TPU_WORKER_ID")) is None:
        return None
    size = len(_workers(source))
    if not 0 <= index < size:
        raise DiscoveryError(f"TPU_WORKER_ID={index} does not fit the {size} workers in {source}")
    slices, slice_id = number("MEGASCALE_NUM_SLICES") or 1, number("MEGASCALE_SLICE_ID")
    if slices == 1:
        return Identity(str(index), size)
    return None if slice_id is None else Identity(str(slice_id * size + index), slices * size)


def _source() -> str | None:
    return next(filter(variable, VARIABLES), None)


def _workers(source: str) -> list[str]:
    text = address_file.read_text(variable(source)) if source == _PATH else variable(source)
    with reading(source):
        workers = split_list(text)
        for worker in workers or [text]:
            parse_address(worker)
    return workers
