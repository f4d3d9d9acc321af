"""Tells each XGBoost worker of one generation who is next in the ring. From that it works out its own rank."""

import asyncio
import secrets
import socket

from tracker.core.queries import Seated
from tracker_proto.addresses import Address, is_loopback
from tracker_proto.v1 import tracker_pb2 as pb

TICKET_PREFIX = "tracker-seat-"


class Ring:
    def __init__(self, members: list[Seated]) -> None:
        self.size = max(member.ranks.stop for member in members)
        self.unmodified = {one.ranks.start: one for one in members if one.role == pb.Join.XGBOOST and not one.left}
        """By rank, those that speak only this protocol and have not shut down."""
        self.broken = False
        self.tickets: dict[str, int] = {}
        self.sources: dict[int, str] = {}
        self._addresses: dict[int, asyncio.Future[Address]] = {}
        # Workers pass these addresses on to each other, so loopback will do only if all are on this machine.
        remote = next((member.origin for member in members if not is_loopback(member.origin)), None)
        self.own_address = _address_towards(remote) if remote else ""
        """Of the tracker's machine. It is a number, because XGBoost has room for only 64 bytes of a name."""
        for rank, member in self.unmodified.items():
            self.place(rank, member.origin, member.port)

    def ticket(self, rank: int) -> str:
        """Stands in for the task id, to tie an XGBoost connection to a seat that is already held."""
        ticket = TICKET_PREFIX + secrets.token_hex(16)
        self.tickets[ticket] = rank
        return ticket

    def place(self, rank: int, source: str, port: int) -> None:
        self.sources[rank] = source
        if self._address(rank).done():  # The ring is being formed a second time.
            del self._addresses[rank]
        self._address(rank).set_result(
            Address(self.own_address if self.own_address and is_loopback(source) else source, port)
        )

    async def next_after(self, rank: int) -> tuple[int, Address]:
        following = (rank + 1) % self.size
        address = await asyncio.shield(self._address(following))
        self._addresses.pop(following, None)  # Each place is told once, so that a second ring does not get an old port.
        return following, address

    def _address(self, rank: int) -> "asyncio.Future[Address]":
        if rank not in self._addresses:
            self._addresses[rank] = asyncio.get_running_loop().create_future()
        return self._addresses[rank]


def _address_towards(remote: str) -> str:
    """Connecting a datagram socket sends nothing, but picks the route."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in remote else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((remote, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return ""
