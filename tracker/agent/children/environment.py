"""How each child of one generation starts: its command, its CPUs, torchrun's variables, and those that lead to us."""

import contextlib
import json
import math
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracker.agent.machine import cgroups
from tracker.agent.machine.numa import Topology
from tracker.agent.setup.spec import WorkerSpec
from tracker.agent.system.process import Program
from tracker.agent.watch import py_spy
from tracker_proto import limits
from tracker_proto.seats import seat_ticket
from worker._client.dial import Dialer
from worker._client.link import Link
from worker._common import machine
from worker._common.settings import DECLARED, settings
from worker._probe import startup

_PROBE_FOLDER = os.path.realpath(startup.__path__[0])
_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
# Scripts print their environment. A rank needs none of these, and etcd holds the job's token.
_LAUNCHERS_SECRETS = ("token", "read_token", "etcd_password", "notify")
# They describe the launcher, but DeepSpeed and others take them for the process's own.
_MPIS = {
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    "LOCAL_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
}


class Sockets(NamedTuple):
    """The paths at which a child calls its launcher. Without one, it gets no probe, or dials the tracker itself."""

    probes: str
    proxy: str
    debugger: str


class Environment:
    def __init__(
        self,
        spec: WorkerSpec,
        link: Link,
        dialer: Dialer,
        folder: str,
        sockets: Sockets,
        preload: Sequence[str],
        topology: Topology | None,
        shares_stdout: bool,
        preflight: Mapping[str, str],
    ) -> None:
        """With `shares_stdout`, the tracker prints the job's lines where this launcher does.

        `preflight` has the variables that the check of the hosts has found to be needed.
        """
        self._spec = spec
        self._link = link
        self._seat = link.seat()
        self._folder = folder
        self._dialer = dialer
        self._sockets = sockets
        self._preload = preload
        self._topology = topology
        self._shares_stdout = shares_stdout
        self._preflight = preflight
        self._threads = _threads_each(spec.seats, self._seat.local_world_size)

    def program(self, index: int, is_next: bool = False) -> Program:
        """With `is_next`, its command is that of the next generation."""
        spec, seat, local_rank = self._spec, self._seat, self._seat.local_rank + index
        words = [*spec.command, *(spec.restart_args if is_next or seat.generation or spec.is_requeued else ())]
        command = [word.replace("${local_rank}", str(local_rank)) for word in words]
        cpus = None
        if self._topology and spec.flags.numa_binding:
            cpus = self._topology.cpus_for(spec.flags.numa_binding, local_rank, seat.local_world_size)
        has_terminal = seat.rank + index == spec.flags.tty
        stdin = subprocess.DEVNULL if spec.is_remote or (spec.flags.tty is not None and not has_terminal) else None
        return Program(command, self._environment(index), cpus, stdin, has_terminal, inherits=_pmi_socket(spec.seats))

    def forget_error(self, index: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._error_file(index))

    def is_quiet(self, index: int, stream: int) -> bool:
        is_mirrored = self._shares_stdout and self._seat.rank + index == self._spec.flags.tty
        return is_mirrored or self._spec.is_quiet(self._seat.local_rank + index, stream)

    def own_stream(self, index: int, stream: int) -> int | None:
        """Where that stream's lines may go once nothing relays them."""
        is_hidden = self._spec.is_quiet(self._seat.local_rank + index, stream)
        return None if is_hidden or self._spec.is_remote or not self._spec.shows_plain_lines else stream

    def recorded_error(self, index: int) -> tuple[str, str] | None:
        """The cause and traceback that torch's `@record` has left, if it has."""
        try:
            with open(self._error_file(index), "rb") as file:
                error = json.loads(file.read(limits.MIB))["message"]
            return error["message"].strip().partition("\n")[0] or "an error", str(error["extraInfo"]["py_callstack"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def _error_file(self, index: int) -> str:
        return os.path.join(self._folder, f"error-{index}.json") if self._folder else ""

    def _environment(self, index: int) -> dict[str, str]:
        defaults = {"PYTHONUNBUFFERED": 1, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
        if self._threads:
            defaults["OMP_NUM_THREADS"] = self._threads
        torchruns, socket_ = self._torchruns(index), self._sockets.probes
        mpis = {name: torchruns[ours] for ours, names in _MPIS.items() for name in names if name in os.environ}
        named = self._settings(self._seat.rank + index) | {
            "agent": socket_,
            **dict.fromkeys(_LAUNCHERS_SECRETS, ""),
            "local": self._sockets.proxy,
            "debugger": self._sockets.debugger,
            "preload": ",".join(self._preload),
            "modules": "1" if socket_ and index == 0 else "",
            "ptracer": os.getpid() if socket_ and py_spy.needs_permission() else "",
        }
        ours = {DECLARED[name].var.name: value for name, value in named.items()}
        ours |= self._preflight
        if socket_:
            ours["PYTHONPATH"] = os.pathsep.join(filter(None, (_PROBE_FOLDER, os.environ.get("PYTHONPATH"))))
        merged = {name: str(value) for name, value in {**defaults, **os.environ, **torchruns, **mpis, **ours}.items()}
        return {name: value for name, value in merged.items() if value or name not in ours}

    def _torchruns(self, index: int) -> dict[str, object]:
        spec, seat, welcome = self._spec, self._seat, self._link.session.welcome
        local_rank = seat.local_rank + index
        variables: dict[str, object] = {
            "RANK": seat.rank + index,
            "WORLD_SIZE": seat.world_size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": seat.local_world_size,
            "GROUP_RANK": seat.node_rank,
            "GROUP_WORLD_SIZE": seat.node_count,
            "ROLE_NAME": spec.role,
            "ROLE_RANK": seat.role_rank + index,
            "ROLE_WORLD_SIZE": seat.role_world_size,
            "MASTER_ADDR": self._link.master_address(seat.leader_host),
            "MASTER_PORT": seat.leader_port,
            "TORCHELASTIC_RUN_ID": welcome.job or welcome.instance,
            "TORCHELASTIC_RESTART_COUNT": seat.generation - seat.planned_ends,
            "TORCHELASTIC_MAX_RESTARTS": seat.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCHELASTIC_ERROR_FILE": self._error_file(index),
            "TORCHELASTIC_SIGNALS_TO_HANDLE": _SIGNALS,
        }
        if spec.flags.virtual_local_rank:
            visible = machine.visible_gpus()
            own = str(local_rank) if visible is None else "".join(visible[local_rank : local_rank + 1])
            variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": own}
            variables |= {"HIP_VISIBLE_DEVICES": own} if machine.is_rocm() else {}
        return variables

    def _settings(self, rank: int) -> dict[str, object]:
        link, dialer = self._link, self._dialer
        assert link.connection and dialer.found
        addresses, file = [str(link.connection.address)], None
        if link.session.welcome.durable:  # Its successor may be at another of the addresses, or write a new one.
            addresses += dialer.found.addresses
            file = dialer.found._file and (dialer.target.address_file or settings.address_file)
        return {
            "address": ",".join(dict.fromkeys(addresses)),
            "address_file": os.path.abspath(os.path.expanduser(file)) if file else "",
            "seat_token": link.session.welcome.seat_token,
            "job": link.session.welcome.job,
            "seat": seat_ticket(link.session.join.incarnation, rank),
        }


def _pmi_socket(seats: int) -> list[int]:
    """MPICH's `mpirun` and Slurm's PMI-2 give each task one, which `MPI_Init` needs. Only one child can have it."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        if seats == 1 and os.get_inheritable(descriptor := int(os.environ["PMI_FD"])):  # None of our own is.
            return [descriptor]
    return []


def _threads_each(own_ranks: int, local_ranks: int) -> int | None:
    """Otherwise every process starts a thread for every core of the machine. A quota is this launcher's alone."""
    cores, quota = cgroups.bound_cores(), cgroups.cpu_quota()
    if local_ranks == 1 and quota >= cores:
        return None
    return max(math.floor(min(cores / local_ranks, quota / own_ranks)), 1)
