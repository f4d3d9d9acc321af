"""Where each rank is. The roster is serialised once, however many members read it."""

from collections import Counter
from collections.abc import Sequence

from tracker.core.model.member import Member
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
        # The first ones are the likeliest to be lost with the tracker's machine.
        self._herald = next((member for member in reversed(members) if member.join.can_notify), None)
        self._node_of = _nodes(members)
        self._node_seats: Counter[int] = Counter()
        self._first_local_rank: dict[Member, int] = {}
        self._role_seats: Counter[str] = Counter()
        self._first_role_rank: dict[Member, int] = {}
        for member in members:
            self._first_role_rank[member] = self._role_seats[member.join.role_name]
            self._role_seats[member.join.role_name] += member.join.seats
            self._first_local_rank[member] = self._node_seats[self._node_of[member]]
            self._node_seats[self._node_of[member]] += member.join.seats

    def assignment(self, owner: Member, rank: int) -> pb.Assignment:
        node = self._node_of[owner]
        return pb.Assignment(
            rank=rank,
            world_size=self._size,
            local_rank=self._first_local_rank[owner] + rank - owner.rank,
            local_world_size=self._node_seats[node],
            role_rank=self._first_role_rank[owner] + rank - owner.rank,
            role_world_size=self._role_seats[owner.join.role_name],
            node_rank=node,
            node_count=len(self._node_seats),
            leader_host=self._leader.host,
            leader_port=self._leader.free_port,
            roster=self._inline,
            tells_of_loss=owner is self._herald,
        )


def _nodes(members: Sequence[Member]) -> dict[Member, int]:
    """Numbers those that share local ranks. One that gives no id or devices goes with the first that does."""
    ids: dict[str, str] = {}
    devices: dict[tuple[str, str], str] = {}
    for join in (member.join for member in members):
        if join.machine_id:
            ids.setdefault(join.machine, join.machine_id)
        if join.devices:
            devices.setdefault((join.machine, join.machine_id), join.devices)
    numbers: dict[tuple[str, str, str], int] = {}
    nodes = {}
    for member in members:
        join = member.join
        machine = join.machine, join.machine_id or ids.get(join.machine, "")
        nodes[member] = numbers.setdefault((*machine, join.devices or devices.get(machine, "")), len(numbers))
    return nodes


def _page(members: Sequence[Member]) -> bytes:
    page = pb.RosterPage()
    for member in members:
        join = member.join
        page.blocks.add(seats=join.seats, host=join.host, port=join.port, task_id=join.task_id, labels=join.labels)
    return page.SerializeToString()
