"""Who is in the open collective. A launcher's seats are the bits of one number, so they cost no more than one seat."""

from collections.abc import Iterator, Sequence

from tracker.core.model.context import Timer
from tracker.core.model.member import Member
from tracker_proto import limits
from tracker_proto.seats import seats_in


class Arrivals:
    def __init__(self, owner_of: Sequence[Member], owners: Sequence[Member]) -> None:
        self.count = self.value_bytes = 0
        self.values: dict[int, bytes] = {}
        self._owner_of = owner_of
        self._owners = owners
        self._seats: dict[Member, int] = {}  # By owner, in order of their latest arrival.
        self._speakers: dict[Member, tuple[int, Timer]] = {}  # Each with its owner's seats that it answers for.

    def __len__(self) -> int:
        return self.count

    def __contains__(self, rank: int) -> bool:
        owner = self._owner_of[rank]
        return bool(self.of(owner) >> rank - owner.rank & 1)

    def __iter__(self) -> Iterator[int]:
        return (owner.rank + seat for owner, seats in self._seats.items() for seat in seats_in(seats))

    @property
    def last(self) -> int:
        owner = next(reversed(self._seats))
        return owner.rank + self._seats[owner].bit_length() - 1

    @property
    def speakers(self) -> list[Member]:
        return list(self._speakers)

    def of(self, owner: Member) -> int:
        return self._seats.get(owner, 0)

    def spoken_by(self, speaker: Member) -> int:
        return self._speakers[speaker][0] if speaker in self._speakers else 0

    def add(self, speaker: Member, seats: int, values: Sequence[bytes], timer: Timer) -> None:
        """None of the seats may be there already."""
        owner = self._owner_of[speaker.rank]
        self._seats[owner] = self._seats.pop(owner, 0) | seats
        self._speakers[speaker] = self.spoken_by(speaker) | seats, timer
        self.count += seats.bit_count()
        if values:
            self.values.update(zip((owner.rank + seat for seat in seats_in(seats)), values, strict=True))
            self.value_bytes += sum(map(limits.payload_size, values))

    def remove(self, speaker: Member, seats: int) -> bool:
        """True if any of them was there."""
        owner, (spoken, timer) = self._owner_of[speaker.rank], self._speakers.get(speaker, (0, None))
        if not (seats := seats & spoken) or timer is None:
            return False
        timer.cancel()
        self._speakers[speaker] = spoken & ~seats, timer
        self._seats[owner] &= ~seats
        self.count -= seats.bit_count()
        if spoken == seats:
            del self._speakers[speaker]
        if not self._seats[owner]:
            del self._seats[owner]
        if self.values:
            for seat in seats_in(seats):
                self.value_bytes -= limits.payload_size(self.values.pop(owner.rank + seat, b""))
        return True

    def clear(self) -> None:
        for _, timer in self._speakers.values():
            timer.cancel()
        self._seats, self._speakers, self.values, self.count, self.value_bytes = {}, {}, {}, 0, 0

    def absent(self) -> Iterator[int]:
        for owner in self._owners:
            if lacking := ~self.of(owner) & (1 << len(owner.seats)) - 1:
                yield from (owner.rank + seat for seat in seats_in(lacking))
