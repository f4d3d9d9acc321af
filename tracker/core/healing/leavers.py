"""Those whose generation or job is over, and who have yet to send their last lines and say goodbye."""

from collections.abc import Iterable, Sequence
from functools import partial

from tracker.core.model.context import Context
from tracker.core.model.member import Member
from tracker.core.model.notices import Drained

DRAIN_SECONDS = 3.0


class Leavers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.retired: dict[str, Member] = {}
        """Of earlier generations, and still connected."""
        self._awaited: set[str] | None = None  # None until the job has ended, and again once it is drained.

    def drain(self, members: Sequence[Member], has_finished: bool = False) -> None:
        """Launchers may take as long as they stay connected, so that no job loses a line.

        Other members have yet to hear of a failure. Their programs may never ask, so their time is bounded.
        """
        launchers = {member.id for member in (*members, *self.retired.values()) if member.is_launcher}
        others = set() if has_finished else {member.id for member in members} - launchers
        self._awaited = launchers | others
        seconds = DRAIN_SECONDS + longest_grace(members) if others else 0
        self._context.after(seconds, partial(self._stop_awaiting, others))

    def left(self, member_id: str) -> None:
        self.retired.pop(member_id, None)
        self._stop_awaiting({member_id})

    def await_return(self, member: Member) -> None:
        self._context.after(DRAIN_SECONDS, partial(self._forget_if_gone, member))

    def give_up(self) -> None:
        if self._awaited is not None:
            self._awaited = None
            self._context.emit(Drained())

    def _stop_awaiting(self, member_ids: set[str]) -> None:
        if self._awaited is not None:
            self._awaited -= member_ids
            if not self._awaited:
                self.give_up()

    def _forget_if_gone(self, member: Member) -> None:
        if member.dropped_at is not None:
            self.left(member.id)


def longest_grace(members: Iterable[Member]) -> float:
    return max((member.grace for member in members), default=0)
