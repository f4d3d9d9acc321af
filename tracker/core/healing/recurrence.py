"""Recognises a crash loop: the same failure again and again, with no step gained. It only decides."""

from tracker.core.progress.count import mark_of
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

Recurrence = journal.History.Recurrence
_SLACK_SECONDS, _SLACK_SHARE = 1.0, 0.25


def extend(before: Recurrence, symptom: str, steps: pb.Steps, got_nowhere: bool) -> Recurrence:
    """`steps` is where the failure came. Without a step, only `got_nowhere` shows that none was gained."""
    mark, furthest = mark_of(steps), mark_of(before.furthest)
    if mark is None:
        gained_nothing = got_nowhere
    else:
        gained_nothing = furthest is not None and steps.series == before.furthest.series and mark <= furthest
    if symptom == before.symptom and gained_nothing:
        return Recurrence(symptom=symptom, count=before.count + 1, furthest=before.furthest)
    return Recurrence(symptom=symptom, count=1, furthest=steps)


def is_at_same_step(recurrence: Recurrence, steps: pb.Steps) -> bool:
    """A script may show only every thousandth step, so the time since the last one must be much the same too."""
    ages = steps.latest.age, recurrence.furthest.latest.age
    is_as_late = steps.stride == 1 or max(ages) - min(ages) <= max(_SLACK_SECONDS, _SLACK_SHARE * max(ages))
    mark = mark_of(steps)
    return recurrence.count > 1 and mark is not None and mark == mark_of(recurrence.furthest) and is_as_late
