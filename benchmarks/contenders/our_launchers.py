"""What `tracker run -n 8` does between its start-up and the start of its children. A member's rank is its block's."""

from benchmarks.contenders import ours
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.dial import Dialer, Target
from worker._client.joining import prepare, take_seat
from worker._client.link import Link

SEATS = 8


def serve(size: int, port: int) -> None:
    ours.serve(size * SEATS, port)


class Member:
    def __init__(self, index: int, size: int, port: int) -> None:
        target = Target(f"127.0.0.1:{port}")
        self._link = Link(prepare(pb.Join(role=pb.Join.LAUNCHER, seats=SEATS), target), Dialer(target))
        seat = take_seat(self._link)
        self.rank, self.roster = seat.rank / SEATS, pb.RosterPage.FromString(seat.roster).blocks
