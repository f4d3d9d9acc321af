"""Reaching a tracker to look in on it. No seat is taken."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from tracker.cli import jobs
from tracker.records import folder
from tracker.records.folder import RecordedJob
from tracker_proto import limits
from tracker_proto.addresses import is_loopback, parse_address
from tracker_proto.channel import same_job
from tracker_proto.errors import DiscoveryError, TrackerError, TrackerLost
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client import discovery
from worker._client.connection import Connection
from worker._client.dial import dial_within
from worker._client.target import Target
from worker._client.transport import CallError
from worker._common import machine
from worker._common.console import say
from worker._common.settings import is_set, settings
from worker._common.timeouts import limit
from worker._common.tokens import instance_of

_CONNECT_SECONDS = 2.0  # Enough for a tracker that was started a moment ago.
_STATUS_SECONDS = 10.0


@contextmanager
def connect(job: str | None, address: str | None, address_file: str | None) -> Iterator[Connection]:
    seconds = limit(settings.connect_timeout) if is_set("connect_timeout") else _CONNECT_SECONDS
    with closing(dial_within(seconds, _target(job, address, address_file))) as connection:
        try:
            yield connection
        except CallError as error:
            if error.is_our_fault:
                raise ValueError(str(error)) from None
            raise TrackerLost(f"Lost the tracker at {connection.address}: {error}") from None


def statuses(connection: Connection, follow: bool = False, timeout: float | None = None) -> Iterator[pb.JobStatus]:
    whole = pb.JobStatus()
    for page in connection.pages("Status", pb.StatusRequest(follow=follow), pb.JobStatus, timeout):
        whole.MergeFrom(page)
        if page.complete:
            yield whole
            whole = pb.JobStatus()


def status_of(entry: RecordedJob) -> pb.JobStatus | None:
    """None unless its tracker answers."""
    with suppress(ValueError, TrackerError), connect(entry.first["id"], None, None) as connection:
        return next(statuses(connection, timeout=_STATUS_SECONDS), None)
    return None


def ended_job(job: str | None) -> RecordedJob | None:
    """The job that is meant, if no tracker is left to ask. Where nothing names one, that is the user's latest."""
    if job is None and (settings.address or settings.address_file or discovery.locate(None, None)):
        return None
    found = folder.entries()
    found = found if job is None else folder.matching(job, found)
    if not found or any(one.live for one in found):
        return None
    return found[0] if job is None else jobs.latest_of(job, found)


def _target(job: str | None, address: str | None, address_file: str | None) -> Target:
    as_workers_do = Target(address, address_file, accept_ended=True)
    if job is not None and (address or address_file):
        raise ValueError(f"The job {job!r} and an address were both given; give one")
    if job is not None:
        found = folder.matching(job, folder.entries(say, only_live=True))
        if not any(one.live for one in found):
            has_ended = folder.matching(job, folder.entries())
            raise ValueError(
                f"The job {job!r} is over; `tracker report {job}` tells its story, and `tracker logs` has its lines"
                if has_ended
                else f"No job is called {job!r}; see `tracker ls --all`"
            )
        return _of_record(found, f"match {job!r}")
    if settings.seat_token and not (address or address_file):  # A rank has no token for this, but its user may have.
        own = folder.matching(instance_of(settings.seat_token), folder.entries(say, only_live=True))
        if any(one.live for one in own):
            return _of_record(own, "match this rank's job")
    if address or address_file or settings.address or settings.address_file:
        return as_workers_do
    live = [one for one in folder.entries(say, only_live=True) if one.live]
    if discovery.locate(None, None):  # A scheduler names a machine, but not which of its trackers is this job's.
        own = [one for one in live if settings.job and one.first["job"] and same_job(one.first["job"], settings.job)]
        return _of_record(own, "run in this allocation") if own else as_workers_do
    if not live:
        raise DiscoveryError("No job of yours is running; see `tracker report` for the last, or give --address")
    return _of_record(live, "are running")


def _of_record(entries: list[RecordedJob], what: str) -> Target:
    """One that only lingers gives way to one that runs."""
    entries = [one for one in entries if one.is_running] or [one for one in entries if one.live]
    if entries[1:]:
        raise jobs.several(what, entries)
    first, live = entries[0].first, entries[0].live
    is_here = live["machine"] == machine.machine_id()
    outward = [text for text in live["addresses"] if not is_loopback(parse_address(text).host)]
    if not (is_here or outward):
        raise ValueError(f"The job {first['id']} listens only on {first['host']}'s loopback; run this command there")
    addresses = (
        [*live["addresses"], f"127.0.0.1:{live['port']}"] if is_here and outward else outward or live["addresses"]
    )
    return Target(
        ",".join(addresses[-limits.CANDIDATES :]),
        token=live["token"],
        job="",
        instance=first["id"],
        source="the job's record",
    )


def intervene(connection: Connection, wish: pb.Intervention, cannot: str) -> str:
    """Returns the tracker's name for the host, if the wish is about one."""
    decided = connection.call("Intervene", wish, pb.Decided, timeout=30)
    if decided.is_refused:
        raise TrackerError(f"{cannot}: {decided.text}")
    return decided.text
