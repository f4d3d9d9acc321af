"""Keeps a new generation from forming while processes of the last one may still write a checkpoint.

A launcher gives its children time to save only after the tracker has granted it, and the grant raises a fence. One that
was cut off or frozen asks too late, is refused, and kills its children instead. A fence falls when its launcher is
done, or at the latest time that it could need. Fences are journalled, so a grant is sent only once it outlives us.
"""

from collections.abc import Iterable, Mapping
from functools import partial

from tracker.core.model.context import Context, Timer
from tracker.core.model.member import Member
from tracker.core.model.rules import Rules
from tracker_proto import limits
from tracker_proto.v1 import journal_pb2 as journal

PREFIX = "fence/"
_MARGIN = 1.0


class Fences:
    def __init__(self, context: Context, rules: Rules) -> None:
        self._context = context
        self._rules = rules
        self._timers: dict[str, Timer] = {}

    def __bool__(self) -> bool:
        return bool(self._timers)

    def grant_grace(self, launcher: Member) -> None:
        self._raise(launcher.id, launcher.grace)

    def await_kills(self, owners: Iterable[Member]) -> None:
        """Raises a fence for each launcher that has promised to kill its children if it loses the tracker."""
        for owner in owners:
            if owner.join.kills_after > 0 and not owner.left and owner.id not in self._timers:
                # A drop that we have noticed began a heartbeat timeout before that, or else both sides saw it at once.
                since = self._context.now
                if owner.dropped_at is not None:
                    since = owner.dropped_at - self._rules.heartbeat_timeout
                seconds = since + owner.join.kills_after + self._rules.resume_timeout - self._context.now
                self._raise(owner.id, min(max(seconds, 0), limits.LONGEST_GRACE))

    def restore(self, records: Mapping[str, bytes]) -> None:
        for member_id, data in records.items():
            self._raise(member_id, journal.Fence.FromString(data).seconds)

    def lower(self, member_id: str) -> None:
        if timer := self._timers.pop(member_id, None):
            timer.cancel()
            self._context.erase(PREFIX + member_id)

    def _raise(self, member_id: str, seconds: float) -> None:
        self.lower(member_id)
        self._timers[member_id] = self._context.after(seconds + _MARGIN, partial(self.lower, member_id))
        self._context.save(PREFIX + member_id, journal.Fence(seconds=seconds).SerializeToString)
