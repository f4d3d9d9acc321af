"""Which ranks wait for a debugger, which have one, and what to tell of it. It has no I/O and no clock.

The tracker only passes sessions on. It can reach a rank only through a launcher that has offered it, and it keeps
nothing of this in its journal: after a resume, launchers say it all again.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tracker.core.model.notices import Debugging, Held, Notice, Released
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import debug_pb2 as pb
from worker._common.ranks import name_ranks

_GATHER_SECONDS, _MOST_GATHER_SECONDS = 1.0, 5.0
_NEAR_SECONDS = 300.0
_PLACES_TOLD = 8
_REPLIES = ("line", "cancel", "end_of_input", "complete")


class CannotDebug(Exception):
    """Its words are for the operator."""


@dataclass(eq=False)
class DebugOffer:
    """A launcher that lets its ranks be debugged."""

    ranks: range
    host: str
    send: Callable[[pb.Ordered], None]


@dataclass(eq=False)
class DebugSession:
    number: int
    launcher: DebugOffer
    rank: int
    origin: str
    show: Callable[[pb.Shown], None]
    opened_at: float = math.inf
    torch_timeout: float = 0
    """0 once it has been named."""
    is_prompting: bool = False


class Desk:
    def __init__(self, job_id: str, tell: Callable[[Notice], None]) -> None:
        self._job_id = job_id
        self._tell = tell
        self._launchers: set[DebugOffer] = set()
        self._sessions: dict[int, DebugSession] = {}  # By rank.
        self._numbers = itertools.count(1)
        self._held: dict[int, pb.Hold] = {}  # Each rank's oldest, in the order in which they came.
        self._told: Counter[tuple[str, str]] = Counter()  # How many ranks are held at each place that was told.
        self._untold: set[int] = set()
        self._first_at = self._last_at = math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._held or self._sessions)

    @property
    def held(self) -> list[int]:
        return sorted(self._held)

    @property
    def debugged(self) -> list[int]:
        return sorted(self._sessions)

    # ---- From launchers ----

    def add(self, launcher: DebugOffer, now: float) -> None:
        for earlier in [one for one in self._launchers if one.ranks.start == launcher.ranks.start]:
            self.remove(earlier, now)
        self._launchers.add(launcher)
        launcher.send(pb.Ordered(is_anyone_debugging=bool(self._sessions)))

    def remove(self, launcher: DebugOffer, now: float) -> None:
        if launcher in self._launchers:
            self._hear_holds(launcher, (), now)
            self._launchers.remove(launcher)
        for session in [one for one in self._sessions.values() if one.launcher is launcher]:
            why = f"the session is cut: rank {session.rank}'s generation is ending, or its launcher is out of reach"
            self._end(session, pb.Shown(refusal=why), now)

    def remove_all(self, now: float) -> None:
        launchers, self._launchers = self._launchers, set()
        self._held, self._untold, self._told = {}, set(), Counter()
        for launcher in launchers:
            self.remove(launcher, now)

    def hear(self, launcher: DebugOffer, offered: pb.Offered, now: float) -> None:
        if offered.HasField("holds") and launcher in self._launchers:
            self._hear_holds(launcher, offered.holds.holds, now)
        session = next((one for one in self._sessions.values() if one.number == offered.session), None)
        if not session or session.launcher is not launcher:
            return
        kind = offered.shown.WhichOneof("kind")
        if offered.HasField("torch_timeout"):
            session.opened_at, session.torch_timeout = now, offered.torch_timeout
            self._tell(Debugging(session.rank, launcher.host, session.origin))
            session.show(pb.Shown(note=f"this is pdb on rank {session.rank} on {launcher.host}"))
        elif kind == "refusal":
            why = f"rank {session.rank} cannot be debugged: {offered.shown.refusal}"
            self._end(session, pb.Shown(refusal=why), now)
        elif kind == "ended":
            self._end(session, self._farewell(session), now)
        elif kind:
            if kind in ("prompt", "completions"):
                session.is_prompting = True
            session.show(offered.shown)

    def _hear_holds(self, launcher: DebugOffer, holds: Sequence[pb.Hold], now: float) -> None:
        if any(hold.seat >= len(launcher.ranks) for hold in holds):
            raise ProtocolError("a hold names a seat that is not this launcher's")
        oldest: dict[int, pb.Hold] = {}
        for hold in holds:
            oldest.setdefault(launcher.ranks[hold.seat], hold)
        for rank in launcher.ranks:
            if self._held.get(rank) != oldest.get(rank):
                self._drop_hold(rank)
        for rank, hold in oldest.items():
            if rank not in self._held:
                self._held[rank] = hold
                if not self._told[_place(hold)]:
                    self._untold.add(rank)
                    self._first_at, self._last_at = min(self._first_at, now), now
                else:  # A latecomer to a known place is no news.
                    self._told[_place(hold)] += 1

    def _drop_hold(self, rank: int) -> None:
        if (hold := self._held.pop(rank, None)) is not None and rank not in self._untold:
            self._told -= Counter([_place(hold)])
        self._untold.discard(rank)

    # ---- From operators ----

    def open(self, rank: int, origin: str, show: Callable[[pb.Shown], None]) -> DebugSession:
        """Raises CannotDebug."""
        if busy := self._sessions.get(rank):
            raise CannotDebug(f"rank {rank} has a session already, from {busy.origin}")
        if not (launcher := next((one for one in self._launchers if rank in one.ranks), None)):
            raise CannotDebug(
                f"rank {rank} cannot be debugged, since no launcher with --debug runs it. "
                "`tracker stacks --locals` needs no flag"
            )
        self._sessions[rank] = session = DebugSession(next(self._numbers), launcher, rank, origin, show)
        self._drop_hold(rank)
        launcher.send(pb.Ordered(session=session.number, open=rank - launcher.ranks.start))
        if len(self._sessions) == 1:
            self._announce()
        return session

    def first_held(self) -> int | None:
        """A crash comes before a breakpoint, and the earliest before those that it may have caused."""
        free = [rank for rank in self._held if rank not in self._sessions]
        ranks = [rank for rank in free if self._held[rank].cause] or free
        alike = (rank for rank in ranks if _place(self._held[rank]) == _place(self._held[ranks[0]]))
        return min(alike, default=None)

    def type(self, session: DebugSession, typed: pb.Typed) -> None:
        """One reply to each prompt, so nothing queues up on the way to the rank."""
        kind = typed.WhichOneof("kind")
        if kind != "interrupt" and not (kind in _REPLIES and session.is_prompting):
            raise ProtocolError(f"{kind or 'an empty message'} is not expected now")
        if typed.ByteSize() > limits.DEBUG_LINE_BYTES + 8:
            raise ProtocolError(f"a command may have {limits.DEBUG_LINE_BYTES:,} bytes")
        if kind != "interrupt":
            session.is_prompting = False
        session.launcher.send(pb.Ordered(session=session.number, typed=typed))

    def close(self, session: DebugSession, now: float) -> None:
        if self._sessions.get(session.rank) is session:
            session.launcher.send(pb.Ordered(session=session.number, close=True))
            self._end(session, self._farewell(session), now)

    def release(self, rank: int | None, origin: str) -> str:
        """Lets that rank go on, or all that wait. Raises CannotDebug."""
        ranks = sorted(meant := set(self._held) if rank is None else self._held.keys() & {rank})
        if not ranks:
            raise CannotDebug("no rank waits for a debugger" if rank is None else f"rank {rank} waits for no debugger")
        for launcher in self._launchers:
            if seats := [seat for seat, one in enumerate(launcher.ranks) if one in meant]:
                launcher.send(pb.Ordered(release=pb.Ordered.Seats(seats=seats)))
        for one in ranks:
            self._drop_hold(one)
        self._tell(Released(ranks, origin))
        return f"{name_ranks(ranks)} {'go' if ranks[1:] else 'goes'} on"

    # ---- As time passes ----

    def tick(self, now: float, longest_wait: Callable[[], float], may_tell: bool) -> None:
        """Ranks reach a breakpoint one after the other, so the news waits until no more come."""
        if may_tell and (now - self._last_at >= _GATHER_SECONDS or now - self._first_at >= _MOST_GATHER_SECONDS):
            places: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
            for rank in filter(self._untold.__contains__, self._held):
                places[_place(self._held[rank])].append(rank)
            for ranks in list(places.values())[:_PLACES_TOLD]:
                self._tell(Held(sorted(ranks), self._held[min(ranks)], self._job_id))
            self._told.update({place: len(ranks) for place, ranks in places.items()})
            self._untold, self._first_at, self._last_at = set(), math.inf, math.inf
        for session in self._sessions.values():
            timeout = session.torch_timeout
            if timeout and (left := timeout - max(longest_wait(), now - session.opened_at)) <= _NEAR_SECONDS:
                session.torch_timeout = 0
                words = f"a rank that waits in a collective may fail in about {max(left, 0):.0f} s"
                session.show(pb.Shown(note=f"torch's own timeout of {timeout:g} s goes on meanwhile: {words}"))

    def _farewell(self, session: DebugSession) -> pb.Shown:
        ranks = self._held.keys() - self._sessions.keys()
        command = f"`tracker debug {self._job_id} --continue`"
        rest = f". Still held: {name_ranks(ranks)}, which {command} lets go on" if ranks else ""
        return pb.Shown(ended=f"rank {session.rank} goes on{rest}")

    def _end(self, session: DebugSession, last: pb.Shown, now: float) -> None:
        del self._sessions[session.rank]
        session.show(last)
        if session.opened_at < math.inf:
            self._tell(Debugging(session.rank, session.launcher.host, session.origin, float(now - session.opened_at)))
        if not self._sessions:
            self._announce()

    def _announce(self) -> None:
        for launcher in self._launchers:
            launcher.send(pb.Ordered(is_anyone_debugging=bool(self._sessions)))


def _place(hold: pb.Hold) -> tuple[str, str]:
    """An exception's message often names its rank, so only its type counts."""
    return hold.where, hold.cause.partition(":")[0]
