"""Where `tracker logs` gets a job's lines: from its tracker, and after the end from whatever the job has kept."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracker.cli import jobs
from tracker.logs import saved
from tracker.logs.record import Record, from_json
from tracker.logs.saved import Log
from tracker.records import bundle, folder, kept_log, log_places
from tracker.records.events import Event
from tracker.records.folder import RecordedJob
from tracker.records.log_places import Share
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.console import say, warn
from worker._common.text import count, some


def is_path(job: str) -> bool:
    """A job comes first, because a script or a folder may share its name."""
    is_there = os.path.exists(os.path.expanduser(job))
    return is_there and not folder.matching(job, folder.entries())


def of_path(path: str, follow: bool, ranks: Sequence[int]) -> Log:
    if bundle.is_one(place := Path(path).expanduser()):
        log = bundle.read_log(place, say)
        if left_out := sum(log.gaps):
            say(f"the bundle lacks {count(left_out, 'line')} that the job did not keep")
        return log
    if not place.is_dir():
        return Log(saved.read(path, follow, say))
    copies = folder.copies_in(place, say)
    own = [one for one in copies if one.path.parent == place]
    files = _rank_files(place, ranks, jobs.events_of(own[0]) if len(own) == 1 else ())
    if not (files.files() or copies or follow):
        raise ValueError(f"{path} holds no generation-G/rank-R.log; give the folder of --log-dir, or a --log-file")
    if others := sorted(str(one.path.parent) for one in copies if one.path.parent != place):
        say(f"jobs that ran at the same time have their lines in {some(others)}")
    return Log(files.read(follow), has_times=False)


def of_job(job: str | None, address: str | None, address_file: str | None, follow: bool, ranks: Sequence[int]) -> Log:
    from tracker.cli import remote

    if not (address or address_file) and (entry := remote.ended_job(job)):
        return _of_ended(entry, ranks)

    def ask() -> Iterator[list[Record]]:
        with remote.connect(job, address, address_file) as connection:
            pages = connection.pages("Tail", pb.TailRequest(follow=follow, ranks=ranks), pb.TailPage)
            for number, page in enumerate(pages):
                if page.skipped:  # Before the first page, these are the job's earliest lines.
                    job_id = "" if number else connection.call("Probe", pb.Empty(), pb.Welcome, 30).instance
                    yield from _earliest(job_id, page.skipped)
                else:
                    yield [from_json(line) for line in page.records]

    return Log(ask())


def of_record(entry: RecordedJob) -> Log:
    """Whatever is on disk, even if the job still runs. Where nothing is, that is said."""
    try:
        is_copy = entry.path.name.startswith("record-")  # Its folder may have moved since the job named it.
        if is_copy and not folder.record_of(entry.first["id"]).exists():
            return of_path(str(entry.path.parent), False, ())
        if entry.is_running and (parts := kept_log.by_job(folder.of_user()).get(entry.first["id"])):
            return _of_kept(parts)
        return _of_ended(entry, ())
    except ValueError as error:
        say(str(error))
        return Log([])


def _earliest(job_id: str, wanted: int) -> Iterator[list[Record]]:
    """The lines that a running tracker no longer has in memory, as far as its kept log has them."""
    parts = kept_log.by_job(folder.of_user()).get(job_id, [])
    if parts and _was_resumed(job_id):  # A later tracker counts its lines from 0 again.
        parts = []
    for page in _read_kept(parts):
        if wanted <= 0:
            return
        if isinstance(page, int):
            _say_left_out(min(page, wanted))
        else:
            yield page[:wanted]
        wanted -= page if isinstance(page, int) else len(page)
    if wanted > 0:
        say(f"skipped {count(wanted, 'line')} no longer in the tracker's history; --log-file keeps all")


def _was_resumed(job_id: str) -> bool:
    return any(event["event"] == "started" for event in jobs.events_of(folder.entry(folder.record_of(job_id)))[1:])


def _of_ended(entry: RecordedJob, ranks: Sequence[int]) -> Log:
    """What the user has asked for comes first, since it has every line. Of the two, only the file has the times."""
    events, name = jobs.events_of(entry), entry.first["id"]
    others = [(one.first, one.last) for one in folder.entries() if one.first["id"] != name]
    files, folders = (log_places.shares(events, key, others) for key in ("log_file", "log_dir"))
    gone = [share.path for share in (*files, *folders) if not share.path.exists()]
    for path in gone:
        say(f"{path}, where the job {name} kept its lines, is not there; if it has moved, give --file")
    parts = kept_log.by_job(entry.path.parent).get(name)
    if parts and kept_log.outranks_files(entry.path.parent, name):
        say(f"the job {name} could not write all its lines to its own files, so these come from the kept log")
        return _of_kept(parts)
    if files := [share for share in files if share.path not in gone and not (share.is_mixed and parts)]:
        _introduce(name, files)
        return Log(page for share in files for page in _read_file(share))
    if folders := [share for share in folders if share.path not in gone]:
        _introduce(name, folders)
        readers = (_rank_files(one.path, ranks, events).read(False, one.starts, one.ends) for one in folders)
        return Log((page for reader in readers for page in reader), has_times=False)
    if parts:
        return _of_kept(parts)
    lack = "has no log left" if gone or entry.first.get("keeps_log") else "recorded no log"
    if not (lines := list(_last_lines(events))):
        raise ValueError(f"The job {name} is over, and {lack}; `tracker report {name}` tells its story")
    say(f"the job {name} is over, and {lack}. These are its failed ranks' last lines; see `tracker report {name}`")
    return Log([lines], has_times=False)


def _read_kept(parts: list[kept_log.LogPart]) -> Iterator[list[Record] | int]:
    try:
        yield from kept_log.read(parts)
    except OSError as error:
        raise ValueError(f"Cannot read {error.filename}: {error.strerror}") from None


def _of_kept(parts: list[kept_log.LogPart]) -> Log:
    gaps: list[int] = []

    def pages() -> Iterator[list[Record]]:
        for page in _read_kept(parts):
            if isinstance(page, int):
                gaps.append(page)
                _say_left_out(page)
            else:
                yield page

    return Log(pages(), gaps=gaps)


def _say_left_out(lines: int) -> None:
    """It waits until that is printed, so that on a terminal it stands where the lines would."""
    warn(f"left out here: {count(lines, 'line')} that the job did not keep; --keep-logs or --log-file keeps more")


def _introduce(name: str, shares: Sequence[Share]) -> None:
    paths = " and ".join(str(share.path) for share in shares)
    say(f"the job {name} is over, so these lines come from {paths}; `tracker report {name}` tells its story")
    if any(share.is_mixed for share in shares):
        say("warning: another job wrote there at the same time, and its lines are among these")


def _read_file(share: Share) -> Iterator[list[Record]]:
    end = math.inf if share.ends is None else share.ends.get("", math.inf)
    return saved.read(str(share.path), False, say, share.starts.get("", 0), end)


def _rank_files(place: Path, ranks: Sequence[int], events: Sequence[Event]) -> saved.SavedRanks:
    groups = [event for event in events if event["event"] == "formed"]

    def host_of(generation: int, rank: int) -> str:
        """Each run of a requeued job counts its generations from 0, so a file may have had several hosts."""
        rows = (row for group in groups if group["generation"] == generation for row in group["hosts"])
        hosts = {host for host, first, number in rows if first <= rank < first + number}
        return hosts.pop() if len(hosts) == 1 else ""

    return saved.SavedRanks(place, ranks, host_of)


def _last_lines(events: Sequence[Event]) -> Iterator[Record]:
    for event in events:
        if event["event"] == "failure" and event["rank"] is not None and isinstance(event.get("last_lines"), list):
            for seq, line in enumerate(event["last_lines"], 1):
                yield saved.timeless(event["generation"], event["rank"], event["host"] or "", seq, str(line))
