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

    def drain(self, members: Sequence[Member]) -> None:
        """Gives `members` a bounded time to hear the outcome and send their last lines."""
        self._awaited = {member.id for member in members}
        self._context.after(DRAIN_SECONDS + longest_grace(members) if members else 0, self.give_up)

    def drain_finished(self, members: Sequence[Member]) -> None:
        """Launchers may take as long as they stay connected: a finished job loses no line."""
        self._awaited = {member.id for member in (*members, *self.retired.values()) if member.is_launcher}
        if not self._awaited:
            self.drain([])

    def left(self, member_id: str) -> None:
        self.retired.pop(member_id, None)
        if self._awaited is not None:
            self._awaited.discard(member_id)
            if not self._awaited:
                self.give_up()

    def await_return(self, member: Member) -> None:
        self._context.after(DRAIN_SECONDS, partial(self._forget_if_gone, member))

    def give_up(self) -> None:
        if self._awaited is not None:
            self._awaited = None
            self._context.emit(Drained())

    def _forget_if_gone(self, member: Member) -> None:
        if member.dropped_at is not None:
            self.left(member.id)


def longest_grace(members: Iterable[Member]) -> float:
    return max((member.grace for member in members), default=0)
