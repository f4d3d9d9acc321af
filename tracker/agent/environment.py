"""The variables with which a child starts: torchrun's, and those that lead `bootstrap()` to its seat."""

import os
from collections.abc import Sequence

from tracker.agent import resources, spy
from tracker_proto.seats import seat_ticket
from worker._client.link import Link
from worker._common.settings import DECLARED, settings

_PROBE_FOLDER = os.path.join(os.path.dirname(os.path.realpath(__file__)), "probe")


def child_environment(link: Link, index: int, local_socket: str | None, preload: Sequence[str]) -> dict[str, str]:
    """Without a `local_socket`, the child gets no probe."""
    seat, welcome = link.session.assignment, link.session.welcome
    assert seat is not None
    rank = seat.rank + index
    defaults = {"PYTHONUNBUFFERED": 1, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    if seat.local_world_size > 1:  # Otherwise every process starts a thread for every core.
        defaults["OMP_NUM_THREADS"] = max(resources.bound_cores() // seat.local_world_size, 1)
    torchruns = {
        "RANK": rank,
        "WORLD_SIZE": seat.world_size,
        "LOCAL_RANK": seat.local_rank + index,
        "LOCAL_WORLD_SIZE": seat.local_world_size,
        "GROUP_RANK": seat.node_rank,
        "GROUP_WORLD_SIZE": seat.node_count,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": seat.world_size,
        "MASTER_ADDR": seat.leader_host,
        "MASTER_PORT": seat.leader_port,
        "TORCHELASTIC_RUN_ID": welcome.job or welcome.instance,
        "TORCHELASTIC_RESTART_COUNT": seat.generation - seat.planned_ends,
        "TORCHELASTIC_MAX_RESTARTS": seat.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    probing = {
        "agent": local_socket or "",
        "ptracer": os.getpid() if local_socket and spy.needs_permission() else "",
        "preload": ",".join(preload),
    }
    ours = {DECLARED[name].var.name: value for name, value in (_settings(link, rank) | probing).items()}
    if local_socket:
        ours["PYTHONPATH"] = os.pathsep.join(filter(None, (_PROBE_FOLDER, os.environ.get("PYTHONPATH"))))
    environment = {name: str(value) for name, value in {**defaults, **os.environ, **torchruns, **ours}.items()}
    return {name: value for name, value in environment.items() if value or name not in ours}


def _settings(link: Link, rank: int) -> dict[str, object]:
    dialer = link.dialer
    assert link.connection and dialer.found
    addresses, file = [str(link.connection.address)], None
    if link.session.welcome.durable:  # Its successor may be at another of the addresses, or write a new one.
        addresses += dialer.found.addresses
        file = dialer.found._file and (dialer.target.address_file or settings.address_file)
    return {
        "address": ",".join(dict.fromkeys(addresses)),
        "address_file": os.path.abspath(os.path.expanduser(file)) if file else "",
        "token": dialer.credentials.token,
        "job": link.session.welcome.job,
        "seat": seat_ticket(link.session.join.incarnation, rank),
    }
