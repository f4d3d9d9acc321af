"""Which failure came first.

One failure makes others within milliseconds, and the reports reach the tracker in any order. So a failure is dated not
by its report but by its first sign, on the tracker's clock, and the earliest is the cause.
"""

import re
from collections.abc import Collection

from tracker.core.diagnosis.scene import parties
from tracker.core.model.context import Context
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences
from worker._common.ranks import name_ranks
from worker._common.text import cut, some

SETTLE_SECONDS = 0.5
"""From the first report to the verdict. An earlier failure's report has had this long to overtake it."""
DROP_HEAD_START = 0.1
"""A death reaches the tracker and the dead worker's peers in the same instant, so their errors may be read first."""
_OLDEST_REPORT = 1e6
_CONSEQUENCES_SHOWN = 5
_NOISE = re.compile(r"\[/\S+:\d+\] | \[[0-9a-f.:]+\]:\d+|\. This is typically caused.*")


def date_of(report: pb.Exit, context: Context) -> float:
    """An age needs no shared clock, and is wrong only by the time that the report took to be read."""
    age = report.age if 0 < report.age < _OLDEST_REPORT else 0
    at = context.now - age
    if (pause := context.recent_pause) and report.time > 0:
        # That time may have been the whole pause. Only within those bounds do we believe the sender's clock.
        return min(at, max(report.time, pause.start - age))
    return at


def first_of(suspects: Collection[journal.Suspect]) -> journal.Suspect:
    first = min(suspects, key=_order)
    if first.vanished or is_killed(first):
        return first
    # A launcher learns of a signal later than the victim's peers do, so a death by signal outranks an exception that
    # is only a little earlier.
    killed = [suspect for suspect in suspects if is_killed(suspect) and suspect.at <= first.at + SETTLE_SECONDS]
    return min(killed, key=_order, default=first)


def verdict(first: journal.Suspect, suspects: Collection[journal.Suspect]) -> pb.Failure:
    failure = pb.Failure()
    failure.CopyFrom(first.failure)
    others = [suspect for suspect in sorted(suspects, key=_order) if suspect is not first]
    if failure.no_culprit and first.vanished:
        unheard = [suspect.failure for suspect in (first, *others) if suspect.failure.no_culprit]
        hosts = some(list(dict.fromkeys(one.host for one in unheard)), shown=3)
        failure.cause = (
            f"the tracker was away, and has not heard from {name_ranks(one.rank for one in unheard)} on {hosts} since "
            "it came back. It cannot know whether they finished, were killed, or are busy in native code"
        )
        others = [suspect for suspect in others if not suspect.failure.no_culprit]
    failure.consequences.extend(_fold(others))
    return failure


def _fold(suspects: list[journal.Suspect]) -> list[str]:
    folded = list(parties({suspect.failure.rank: cut(_gist(suspect), 200) for suspect in suspects}).items())
    lines = [f"{name_ranks(ranks)}: {cause}" for cause, ranks in folded[:_CONSEQUENCES_SHOWN]]
    if others := [rank for _, ranks in folded[_CONSEQUENCES_SHOWN:] for rank in ranks]:
        lines.append(f"{name_ranks(others)}: other errors")
    return lines


def _gist(suspect: journal.Suspect) -> str:
    """Leaves out what differs from rank to rank and tells a reader nothing, so that alike errors fold into one line."""
    return _NOISE.sub("", suspect.failure.cause) if is_victim(suspect) else suspect.failure.cause


def _order(suspect: journal.Suspect) -> tuple[float, int]:
    return suspect.at, suspect.failure.rank


def is_killed(suspect: journal.Suspect) -> bool:
    return suspect.failure.status < 0 and not is_victim(suspect)


def is_victim(suspect: journal.Suspect) -> bool:
    return consequences.is_one(suspect.failure.consequence)
