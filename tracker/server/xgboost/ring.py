"""Tells each XGBoost worker of one generation who is next in the ring. From that it works out its own rank."""

import asyncio
import secrets

from tracker.core.generation import Generation
from tracker_proto.addresses import Address, is_loopback

TICKET_PREFIX = "tracker-seat-"


class Ring:
    def __init__(self, group: Generation, tracker_host: str) -> None:
        self.group = group
        self.broken = False
        self.tickets: dict[str, int] = {}
        self.sources: dict[int, str] = {}
        self._stops: dict[int, asyncio.Future[Address]] = {}
        # Workers pass these addresses on to each other, so loopback will do only if all are on this machine.
        spread = not all(is_loopback(member.origin) for member in group.members.values())
        self._for_loopback = tracker_host if spread else None
        for owner in group.owners:
            if not owner.has_stream:
                self.place(owner.rank, owner.origin, owner.join.port)

    def ticket(self, rank: int) -> str:
        """Stands in for the task id, to tie an XGBoost connection to a seat that is already held."""
        ticket = TICKET_PREFIX + secrets.token_hex(16)
        self.tickets[ticket] = rank
        return ticket

    def place(self, rank: int, source: str, port: int) -> None:
        self.sources[rank] = source
        if self._stop(rank).done():  # The ring is being formed a second time.
            del self._stops[rank]
        self._stop(rank).set_result(
            Address(self._for_loopback if self._for_loopback and is_loopback(source) else source, port)
        )

    async def next_after(self, rank: int) -> tuple[int, Address]:
        following = (rank + 1) % len(self.group.owner_of)
        address = await asyncio.shield(self._stop(following))
        self._stops.pop(following, None)  # Each place is told once, so that a second ring does not get an old port.
        return following, address

    def _stop(self, rank: int) -> "asyncio.Future[Address]":
        if rank not in self._stops:
            self._stops[rank] = asyncio.get_running_loop().create_future()
        return self._stops[rank]
