"""A planned end. Launchers end their children, and the group works on meanwhile, so that ranks can agree and save.

Nobody is blamed for what happens in that time: a rank that ends makes its peers fail, as it always does.
"""

from tracker.core.group.seats import Seats
from tracker.core.healing.leavers import longest_grace
from tracker.core.model.context import Context
from tracker.core.model.member import Member, Seat
from tracker.core.model.notices import WoundDown
from tracker_proto.v1 import tracker_pb2 as pb

_REPORT_SECONDS = 2.0  # For a launcher to hear of it, and at the end to say whom it has killed.


class WindDown:
    def __init__(self, context: Context, seats: Seats, outcome: pb.Down) -> None:
        """`outcome` is what every member hears afterwards."""
        self.outcome = outcome
        self.cut_short_by = 0
        self._context = context
        self._seats = seats
        # A worker without a launcher cannot be sent a signal. It learns of the end from the outcome.
        self._launchers = [owner for owner in seats.owners if owner.is_launcher and not owner.left]
        self._ranks = [
            rank for launcher in self._launchers for rank in launcher.ranks if seats[rank] is not Seat.FINISHED
        ]
        self._awaited = self._ranks.copy()
        self._grace = longest_grace(self._launchers)
        self._timer = context.after(self._grace + _REPORT_SECONDS, self._give_up)
        context.send(self._launchers, self._message)

    @property
    def why(self) -> str:
        failure = self.outcome.failure
        if self.outcome.HasField("stopped"):
            return f"the job is being stopped {self.outcome.stopped}"
        return failure.cause if failure.is_planned else f"on {failure.host}, {failure.cause}"

    @property
    def is_over(self) -> bool:
        while self._awaited and self._seats.is_decided(self._awaited[-1]):
            self._awaited.pop()
        return not self._awaited

    def remind(self, member: Member) -> None:
        if member.is_launcher:
            self._context.send([member], self._message)

    def close(self) -> WoundDown:
        self._timer.cancel()
        in_time = {rank for rank in self._ranks if self._seats[rank] in (Seat.STOPPED, Seat.FINISHED)}
        late = [rank for rank in self._ranks if rank not in in_time]
        return WoundDown(sorted(in_time), late, self._grace, self.cut_short_by)

    def _give_up(self) -> None:
        """No generation follows a stop, so a launcher that is still there may let its ranks save for longer."""
        there = (one for one in self._launchers if one.dropped_at is None and not one.left)
        if self.outcome.HasField("stopped") and any(map(self._seats.undecided, there)):
            self._timer = self._context.after(_REPORT_SECONDS, self._give_up)
        else:
            self._awaited.clear()

    @property
    def _message(self) -> pb.Down:
        return pb.Down(wind_down=self.why, ends_job=self.outcome.HasField("stopped"))
