"""What `tracker run` was asked to do, as one typed value."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracker.options import FLAGS, Options
from tracker_proto.addresses import Address
from worker._common import hostfile, hostlist
from worker._common.hostfile import Host
from worker._common.settings import settings
from worker._common.variables import read

_FOR_THE_TRACKER = {*FLAGS, "world_size", "address_file"}


@dataclass(frozen=True)
class LaunchFlags:
    tracker: Options = field(default_factory=lambda: Options(0))
    """The flags of `tracker serve`. A world size of 0 means that none was given."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """What it was parsed from, which tells a flag that was given from a default."""

    # Where the tracker is.
    serve: bool = False
    address: str | None = None
    hostfile: str | None = None
    ssh: bool = False
    standalone: bool = False
    nodes: tuple[int, int] | None = None
    node_rank: int | None = None
    endpoint: Address | None = None
    master_addr: str | None = None
    is_host: bool | None = None
    is_torchruns: bool = False
    """The command line was written for torchrun."""

    # What runs here.
    procs: int | str | None = None
    env: Sequence[str] = ()
    module: bool = False
    no_python: bool = False
    run_path: bool = False
    grace: float = 30.0
    no_probe: bool = False
    health_check: str | None = None
    health_check_timeout: float = 60.0
    restart_args: str = ""
    warm: bool = False
    requeue: bool = False
    preload: str = ""
    on_lost_tracker: str = "auto"
    master_port: int | None = None
    role: str = ""
    sidecar: bool = False
    numa_binding: str | None = None
    virtual_local_rank: bool = False
    tty: int | None = None
    debug: bool = False
    debug_wait: float | None = None
    shown_ranks: Sequence[int] = ()
    redirects: Mapping[str, int] = field(default_factory=dict)
    """By local rank, or for all by the empty key: 1 is stdout, 2 stderr, and 3 both."""
    tee: Mapping[str, int] = field(default_factory=dict)
    line_prefix: str = ""

    @property
    def has_address(self) -> bool:
        return (
            self.address is not None or "address_file" in self.given or bool(settings.address or settings.address_file)
        )

    def listed_hosts(self) -> tuple[list[Host], str]:
        """The hosts that a flag lists, and that flag's name. Raises ValueError."""
        if "hosts" in self.given and self.hostfile is not None:
            raise ValueError("--hosts and --hostfile both list the job's hosts; give one")
        source = "--hosts" if self.hostfile is None else "--hostfile"
        try:
            if self.hostfile is not None:
                return hostfile.read(self.hostfile), source
            names = hostlist.expand(str(self.tracker.hosts)) if self.tracker.hosts else ()
            return [Host(name, 1, name) for name in names], source
        except ValueError as error:
            raise ValueError(f"{source} is malformed: {error}") from None

    def check_requeue(self) -> None:
        """A mistake would otherwise show only when the time is up. Raises ValueError.

        Every launcher of a job comes to the same answer, so none is left waiting for another.
        """
        if not self.requeue:
            return
        if not read("SLURM_JOB_ID"):
            raise ValueError("--requeue works only in a job of Slurm's; submit this with sbatch, or leave the flag out")
        if not shutil.which("scontrol"):
            raise ValueError("--requeue needs Slurm's scontrol; put it on PATH, in a container too")
        if self.tracker.state:
            raise ValueError(
                "--requeue starts the job afresh, and --state would resume the run that has ended; give one"
            )

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "LaunchFlags":
        """From the command line's values, by the names of these fields and of those of `Options`."""
        trackers = {name: value for name, value in given.items() if name in _FOR_THE_TRACKER}
        own = {one.name: given[one.name] for one in dataclasses.fields(cls) if one.name in given}
        return cls(Options(**{"world_size": 0, **trackers}), given, **own)
