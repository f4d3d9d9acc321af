"""Which failure came first. Only the tracker's clock orders them."""

from collections import defaultdict
from collections.abc import Collection

from tracker_proto.text import cut, name_ranks
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

SETTLE_SECONDS = 0.5
# A death reaches the tracker and the dead worker's peers in the same instant, so their errors may be read first.
DROP_HEAD_START = 0.1
_CONSEQUENCES_SHOWN = 5


def first_of(suspects: Collection[journal.Suspect]) -> journal.Suspect:
    first = min(suspects, key=_order)
    if first.vanished or _signalled(first):
        return first
    # A launcher learns of a signal later than the victim's peers do.
    killed = [suspect for suspect in suspects if _signalled(suspect) and suspect.at <= first.at + SETTLE_SECONDS]
    return min(killed, key=_order, default=first)


def verdict(suspects: Collection[journal.Suspect]) -> pb.Failure:
    first = first_of(suspects)
    ranks_by_cause: defaultdict[str, list[int]] = defaultdict(list)
    for suspect in sorted(suspects, key=_order):
        if suspect is not first:
            ranks_by_cause[cut(suspect.failure.cause, 200)].append(suspect.failure.rank)
    folded = list(ranks_by_cause.items())
    failure = pb.Failure()
    failure.CopyFrom(first.failure)
    failure.consequences.extend(f"{name_ranks(ranks)}: {cause}" for cause, ranks in folded[:_CONSEQUENCES_SHOWN])
    if others := [rank for _, ranks in folded[_CONSEQUENCES_SHOWN:] for rank in ranks]:
        failure.consequences.append(f"{name_ranks(others)}: other errors")
    return failure


def _order(suspect: journal.Suspect) -> tuple[float, int]:
    return suspect.at, suspect.failure.rank


def _signalled(suspect: journal.Suspect) -> bool:
    return suspect.failure.status < 0
