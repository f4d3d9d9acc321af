"""The job's warnings. Members repeat theirs on each new stream, and each is told once."""

import collections

from tracker.core.model.context import Context
from tracker.core.model.notices import Warned
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import cut

_KINDS = frozenset(WarningKind)
_OF_ONE_KIND = limits.WARNINGS // 10  # A fault of all hosts at once must leave room for other news.


class Warnings:
    def __init__(self, context: Context, stop_on: frozenset[str] = frozenset()) -> None:
        self.latest: list[pb.Warning] = []
        self.fatal: pb.Warning | None = None
        """The first that --stop-on names."""
        self._stop_on = stop_on
        self._context = context
        self._told: collections.defaultdict[str, set[tuple[str, str | int]]] = collections.defaultdict(set)

    def hear(self, warning: pb.Warning, host: str, generation: int) -> None:
        if warning.kind not in _KINDS:
            raise ProtocolError(f"no warning has the kind {cut(warning.kind, 40)!r}")
        if warning.kind in self._stop_on and not warning.is_guess:
            self.fatal = self.fatal or warning
        if len(self.latest) >= limits.WARNINGS:
            return
        key, told = (warning.subject, generation if warning.job_wide else host), self._told[warning.kind]
        if key not in told and len(told) < _OF_ONE_KIND:
            told.add(key)
            warning.host, warning.time = host, self._context.now
            self.latest.append(warning)
            self._context.emit(Warned(warning))
