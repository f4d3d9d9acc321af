"""Who holds each rank of one generation, who speaks for it, and how far it has come."""

from tracker.core.model.context import Context
from tracker.core.model.member import SEAT_TRANSITIONS, Member, Seat

UNDECIDED = (Seat.OPEN, Seat.CLOSED)


class Seats:
    def __init__(self, context: Context, owners: list[Member]) -> None:
        self._context = context
        self.owners = sorted(owners, key=lambda owner: owner.rank)
        self.owner_of = [owner for owner in self.owners for _ in owner.ranks]
        self.children: dict[int, Member] = {}
        self.left_at: dict[int, float] = {}
        """When each rank that is closed or finished began to leave."""
        if len({owner.join.role_name for owner in owners} - {""}) > 1:
            for owner in owners:
                owner.role = owner.join.role_name
        sidecars = frozenset(rank for owner in owners if owner.join.is_sidecar for rank in owner.ranks)
        self.sidecars = sidecars if len(sidecars) < len(self) else frozenset()
        """The ranks that only serve the others. With nobody to serve, they are ranks like any other."""

    def __len__(self) -> int:
        return len(self.owner_of)

    def __getitem__(self, rank: int) -> Seat:
        owner = self.owner_of[rank]
        return owner.seats[rank - owner.rank]

    def host(self, rank: int) -> str:
        return self.owner_of[rank].join.machine

    def role(self, rank: int) -> str:
        return self.owner_of[rank].role

    def speaker(self, rank: int) -> Member:
        return self.children.get(rank) or self.owner_of[rank]

    def is_decided(self, rank: int) -> bool:
        return self[rank] not in UNDECIDED

    def undecided(self, member: Member) -> list[int]:
        return [rank for rank in member.ranks if self[rank] in UNDECIDED]

    def become(self, rank: int, seat: Seat) -> None:
        assert seat in SEAT_TRANSITIONS[self[rank]], f"rank {rank} went from {self[rank]} to {seat}"
        owner = self.owner_of[rank]
        owner.seats[rank - owner.rank] = seat
        self._context.save(owner.key, owner.encode)
