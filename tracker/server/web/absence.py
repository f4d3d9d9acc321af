"""Whom a forming group lacks."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from tracker.records.events import Event
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import count, inert, natural_key

_SHOWN = 24
_NUMBERED = re.compile(r"([^.]*?)([0-9]{1,9})((?:\..*)?)")


def absentees(status: pb.JobStatus, joined: Counter[str], events: Sequence[Event]) -> list[str]:
    """`joined` counts the seats that are taken, by host."""
    progress = status.progress
    if (seats := progress.world_size - progress.joined) <= 0:
        return []
    # The count of a group that timed out is from its first timeout, and others may have given up since.
    lacking = _last_group(events) - joined if joined.total() == progress.joined else Counter()
    not_back = sorted(lacking.keys() - joined.keys() - set(status.excluded), key=natural_key)
    names = _listed(progress.missing_kind, [name for name in progress.missing if name not in progress.short])
    short = dict(progress.short)
    if progress.missing_kind != "host":
        names = _listed("host", not_back) + names
        short |= {host: lacks for host, lacks in lacking.items() if host in joined}
    names += [f"host {host}, {short[host]} short" for host in sorted(short, key=natural_key)]
    shown = [inert(name) for name in names[:_SHOWN]] or [f"{count(seats, 'worker')}; --hosts would name their hosts"]
    if len(names) > _SHOWN or progress.missing_count > len(progress.missing):
        shown.append(f"and more, {progress.missing_count or len(lacking):,} in all")
    return shown


def _last_group(events: Sequence[Event]) -> Counter[str]:
    seats: Counter[str] = Counter()
    for host, _, ranks in next((event["hosts"] for event in reversed(events) if event["event"] == "formed"), ()):
        seats[host] += ranks
    return seats


def _listed(kind: str, names: Sequence[str]) -> list[str]:
    """Three or more in a row become `host gpu3 to gpu9`."""

    def run_of(entry: tuple[int, str]) -> object:
        numbered = _NUMBERED.fullmatch(entry[1])
        return (numbered[1], numbered[3], int(numbered[2]) - entry[0]) if numbered else entry

    runs = (
        [name for _, name in run] for _, run in itertools.groupby(enumerate(sorted(names, key=natural_key)), run_of)
    )
    return [f"{kind} {text}" for run in runs for text in (run if len(run) < 3 else [f"{run[0]} to {run[-1]}"])]
