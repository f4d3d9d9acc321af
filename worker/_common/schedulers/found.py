"""What a source or a launcher can tell."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tracker_proto import limits
from tracker_proto.address_file import AddressFile
from tracker_proto.addresses import DEFAULT_PORT, Address, parse_address
from tracker_proto.errors import DiscoveryError
from worker._common.variables import IntVar, read


@dataclass(frozen=True)
class Discovery:
    """Where the tracker is, and who this worker is."""

    source: str
    addresses: list[str]
    workers: list[str] = field(default_factory=list)
    task_id: str | None = None
    world_size: int | None = None
    _file: AddressFile | None = field(default=None, repr=False)
    _allocation: "Allocation | None" = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Allocation:
    """The source names the workers' machines, so one of the launchers has to host the tracker."""

    hosts: Sequence[str]
    """The tracker's is the first. The others may be unknown."""
    is_one_each: bool = False
    """Each is meant to run one launcher."""
    task_0_is_first: bool = False
    """Task 0 is sure to be on the first."""
    job: str = ""
    """Tells it from other jobs that may share a machine."""
    shares_no_home: bool = False
    may_be_batch_script: bool = False
    """Its variables do not say whether other launchers have been started."""


@dataclass(frozen=True)
class TaskIdentity:
    """This process, among those that one launcher started."""

    task_id: str
    size: int | None
    source: str = ""
    """Of the size."""
    scope: str = ""
    """Set where the id may be repeated in another."""
    node: tuple[str, int] | None = None
    """The scheduler's name for this machine, and this task's number on it."""

    @property
    def is_first(self) -> bool:
        return not self.task_id.strip("0-")


def candidates(source: str, addresses: Sequence[Address], file: AddressFile | None = None) -> Discovery:
    if not 1 <= len(addresses) <= limits.CANDIDATES:
        raise DiscoveryError(f"{source} must list from 1 to {limits.CANDIDATES} addresses, not {len(addresses):,}")
    return Discovery(source, [str(address) for address in addresses], _file=file)


def on_first_host(
    source: str, first: str, workers: Sequence[str] = (), allocation: Allocation | None = None
) -> Discovery:
    """Any port in `first` is another program's."""
    address = Address(parse_address(first).host, DEFAULT_PORT)
    allocation = allocation or Allocation([address.host], task_0_is_first=True)
    return Discovery(source, [str(address)], list(workers), _allocation=allocation)


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except DiscoveryError:
        raise
    except ValueError as error:
        raise DiscoveryError(f"{source} is malformed: {error}") from None


def variable(name: str) -> str:
    return read(name)


def number(name: str) -> int | None:
    try:
        return IntVar(name, None).get()
    except ValueError as error:
        raise DiscoveryError(f"{error}; correct it, or set TRACKER_DETECT=off") from None


def numbered(index_name: str, size_name: str) -> TaskIdentity | None:
    """None unless both variables are set."""
    if not (variable(index_name) and variable(size_name)):
        return None
    index, size = number(index_name) or 0, number(size_name) or 0
    if not 0 <= index < size:
        raise DiscoveryError(f"{index_name}={index} does not fit {size_name}={size}; or set TRACKER_DETECT=off")
    return TaskIdentity(str(index), size, size_name)
