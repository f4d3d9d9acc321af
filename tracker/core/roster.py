"""Where each rank is. The roster is serialised once, however many members read it."""

from collections import Counter
from collections.abc import Sequence

from tracker.core.members import Member
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb

_INLINE_BYTES = 16 * limits.KIB
_BLOCKS_PER_PAGE = 200  # At the largest names and labels, a page stays under gRPC's default limit.


class Roster:
    def __init__(self, members: Sequence[Member]) -> None:
        """`members` own the seats, and are in rank order."""
        self.pages = [
            _page(members[start : start + _BLOCKS_PER_PAGE]) for start in range(0, len(members), _BLOCKS_PER_PAGE)
        ]
        # Concatenated messages parse as one.
        self._inline = b"".join(self.pages) if sum(map(len, self.pages)) <= _INLINE_BYTES else b""
        self._leader = members[0].join
        self._size = members[-1].ranks.stop
        self._machine_seats: Counter[str] = Counter()
        self._first_local_rank: dict[Member, int] = {}
        for member in members:
            self._first_local_rank[member] = self._machine_seats[member.join.machine]
            self._machine_seats[member.join.machine] += member.join.seats
        self._node_ranks = {machine: index for index, machine in enumerate(self._machine_seats)}

    def assignment(self, owner: Member, rank: int) -> pb.Assignment:
        machine = owner.join.machine
        return pb.Assignment(
            rank=rank,
            world_size=self._size,
            local_rank=self._first_local_rank[owner] + rank - owner.rank,
            local_world_size=self._machine_seats[machine],
            node_rank=self._node_ranks[machine],
            node_count=len(self._node_ranks),
            leader_host=self._leader.host,
            leader_port=self._leader.free_port,
            roster=self._inline,
        )


def _page(members: Sequence[Member]) -> bytes:
    page = pb.RosterPage()
    for member in members:
        join = member.join
        page.blocks.add(seats=join.seats, host=join.host, port=join.port, task_id=join.task_id, labels=join.labels)
    return page.SerializeToString()
