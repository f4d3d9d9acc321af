"""Joining a group."""

import contextlib
from collections.abc import Mapping
from numbers import Integral

from tracker_proto import limits, reasons
from tracker_proto.v1 import tracker_pb2 as pb
from worker import _process
from worker._client.joining import introduce, open_session
from worker._client.local import LauncherRoute
from worker._client.target import Path, Target
from worker._client.transport import Route
from worker._common.reports import rejected
from worker._common.settings import settings
from worker._group import Group, OnFailure


def bootstrap(
    address: str | None = None,
    *,
    address_file: Path | None = None,
    token: str | None = None,
    job: str | None = None,
    task_id: str | int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    advertise: str | None = None,
    peer_port: int | None = None,
    labels: Mapping[str, str] | None = None,
    timeout: float | None = None,
    connect_timeout: float | None = None,
    on_failure: OnFailure = "raise",
    instance: str | None = None,
    plaintext: bool | None = None,
) -> Group:
    """Finds the tracker, takes a seat, and blocks until the group has formed.

        with bootstrap() as group:
            log_tracker(f"I am rank {group.rank} of {group.world_size}")

    `rank` is a request, and `world_size` an expectation that the tracker checks. `advertise` and `peer_port` are what
    peers should dial. `on_failure` is "raise", "exit", or a callable that takes the PeerFailed. `instance` and
    `plaintext` come from `Tracker.worker_args()`. Whatever is not given comes from `worker.settings`.

    A second call in one thread returns that thread's live group.
    """
    if on_failure not in ("raise", "exit") and not callable(on_failure):
        raise ValueError(f'on_failure must be "raise", "exit" or a callable, not {on_failure!r}')
    _check_types(str, address=address, token=token, job=job, advertise=advertise)
    _check_types(Integral, rank=rank, world_size=world_size, peer_port=peer_port)
    _check_types(Mapping, labels=labels)
    if isinstance(group := _process.thread_group(), Group):
        if group._link.session.error is None:
            return group
        group.close()
    join = _request(rank, world_size, peer_port)
    target = Target(address, address_file, token, job, instance or "", plaintext=plaintext)
    # What the environment says of this process's identity can describe only one of its workers.
    claim = _process.first_worker
    is_first = _process.current() is None and claim.acquire(blocking=False)
    try:
        _identify(join, task_id, is_first, finds_launcher=address is None and address_file is None)
        introduce(join, advertise=advertise, labels=labels)
        session = open_session(join, target, timeout=timeout, connect_timeout=connect_timeout)
        group = Group(session, _route(join, target), on_failure)
    finally:
        if is_first:
            claim.release()
    if join.role == pb.Join.CHILD:
        _check_seat(group, rank, world_size)
    return group


def _route(join: pb.Join, target: Target) -> Route:
    if join.role == pb.Join.CHILD and settings.local:
        with contextlib.suppress(OSError):  # As in a container that does not see the socket.
            return LauncherRoute(settings.local, join.ticket)
    from worker._client.dial import Dialer

    if join.role == pb.Join.CHILD:
        target.token = target.token or settings.seat_token
    return Dialer(target)


def _check_types(kind: type, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"bootstrap()'s {name} must be {kind.__name__}, not {type(value).__name__}")


def _request(rank: int | None, world_size: int | None, peer_port: int | None) -> pb.Join:
    join = pb.Join(seats=1)
    if rank is not None:
        try:
            join.rank = limits.whole_number("rank", rank, 0, limits.WORLD_SIZE - 1)
        except ValueError as error:
            raise rejected(reasons.BAD_RANK, str(error)) from None
    if world_size is not None:
        join.world_size = limits.whole_number("world_size", world_size, 1, limits.WORLD_SIZE)
    if peer_port is not None:
        join.port = limits.whole_number("peer_port", peer_port, 0, 65535)
    return join


def _identify(join: pb.Join, task_id: str | int | None, is_first: bool, finds_launcher: bool) -> None:
    if is_first and finds_launcher and (ticket := settings.seat):
        join.role, join.ticket = pb.Join.CHILD, ticket
        return
    from worker._client import discovery

    launched = discovery.identity() if is_first else None
    inherited = (settings.task_id or (launched and launched.task_id)) if is_first else None
    join.task_id = str((inherited or "") if task_id is None else task_id)
    if launched and task_id is None and not settings.task_id:
        join.task_scope = launched.scope
    if launched and launched.size and not join.world_size:
        join.world_size, join.size_source = launched.size, launched.source


def _check_seat(group: Group, rank: int | None, world_size: int | None) -> None:
    """A launcher's child has its seat already, so it can only be told that its wishes do not fit."""
    for reason, what, wanted, given in (
        (reasons.BAD_RANK, "rank", rank, group.rank),
        (reasons.SIZE_MISMATCH, "world size", world_size, group.world_size),
    ):
        if wanted not in (None, given):
            group.close()
            raise rejected(reason, f"`tracker run` gave this process {what} {given}, not {wanted}")
