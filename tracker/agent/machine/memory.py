"""One generation's memory: how much is left, who holds it, and whom the kernel has killed for it.

The kernel counts its kills, and does not say who died. A cgroup may hold other jobs too. So the count is read often,
and a kill explains only the deaths of the ranks that were dying when it was counted.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from tracker.agent.machine import cgroups, processes
from tracker.agent.machine.cgroups import Memory, MemoryCgroup
from tracker.agent.machine.forecast import Forecast, roughly
from tracker.agent.machine.processes import Rank
from tracker.vitals import ALL_BUT_FULL, part_of, size
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.ranks import name_ranks

_LIKELY_SHARE = 0.8
_MOVED_SHARE, _STALE_SHARE = 0.01, 0.05
_HELPER_SECONDS = 15.0  # A DataLoader looks for dead workers every 5 s.
_AT_ONCE_SECONDS = 1.0


@dataclass(frozen=True)
class MemoryFacts:
    """As they were just before a rank's end."""

    memory: Memory | None = None
    held: dict[int, int] = field(default_factory=dict)
    """By rank."""
    was_killed: bool = False
    """The kernel has killed for memory in its cgroup, and the rank did not outlive that."""
    has_lost_script: bool = False
    """It has done so lately, and the script behind the rank's wrapper did not outlive that."""
    has_seen_kill: bool = False
    """It has done so lately, whomever it hit."""
    has_lost_helper: bool = False
    """It has done so lately, and one of the rank's other processes did not outlive that."""
    unexplained: int = 0
    """What has been taken since the ranks' processes were read. It may be theirs."""

    @property
    def others(self) -> int:
        """What is in use, and is not the ranks'."""
        return max(self.memory.used - self.unexplained - sum(self.held.values()), 0) if self.memory else 0

    @property
    def room(self) -> int:
        """For each rank."""
        return max(self.memory.limit - self.others, 0) // len(self.held) if self.memory and self.held else 0


class _Account:
    """Of one cgroup. Ranks are in their launcher's, unless a wrapper has moved them."""

    def __init__(self, membership: str) -> None:
        self.cgroup = MemoryCgroup(membership)
        self.forecast = Forecast()
        self.kills = self.cgroup.oom_kills()
        self.latest = MemoryFacts(self.cgroup.tightest())
        self.measured = self.latest.memory
        self.used_when_shared_out = math.inf
        self.before_kill = self.latest
        self.killed_at = -math.inf
        self.victims: set[int] = set()
        # The ranks that lost their script, or their largest process, to the latest kills.
        self.bereaved: set[int] = set()
        self.thinned: set[int] = set()  # Those that lost any other process.


class MemoryWatch:
    def __init__(self, host: str, ranks: Collection[Rank], earlier_kills: int | None) -> None:
        self._host = host
        self._ranks = ranks
        self._own = cgroups.membership()
        self._accounts = {self._own: _Account(self._own)}  # By the kernel's list of a process's cgroups.
        self._accounts[self._own].kills = earlier_kills

    @property
    def tightest(self) -> MemoryFacts:
        known = [(one.latest.memory.free, one.latest) for one in self._accounts.values() if one.latest.memory]
        return min(known, key=lambda pair: pair[0])[1] if known else MemoryFacts()

    @property
    def has_moved(self) -> bool:
        """Since the ranks were read."""
        return any(
            abs(memory.used - account.used_when_shared_out) > _MOVED_SHARE * memory.used
            for account in self._groups()
            if (memory := account.measured)
        )

    @property
    def has_outgrown_ranks(self) -> bool:
        """Little is left, and so much has been taken since the ranks were read that their shares would mislead."""
        return any(
            memory.used >= _LIKELY_SHARE * memory.limit
            and memory.used - account.used_when_shared_out > _STALE_SHARE * memory.limit
            for account in self._accounts.values()
            if (memory := account.measured)
        )

    def count_kills(self, now: float) -> None:
        for account, ranks in self._groups().items():
            before, account.kills = account.kills, account.cgroup.oom_kills()
            if before is not None and (account.kills or 0) > before and _may_be_ours(account):
                if now - account.killed_at > _HELPER_SECONDS:
                    account.before_kill, account.bereaved, account.thinned = account.latest, set(), set()
                running = [rank for rank in ranks if rank.runs]
                account.victims |= {rank.number for rank in running if processes.is_dying(rank.pid)}
                account.bereaved |= {rank.number for rank in running if _has_lost_script(rank)}
                account.thinned |= {rank.number for rank in running if any(map(processes.is_dying, rank.helpers))}
                account.killed_at = now

    def measure(self) -> None:
        for account in self._groups():
            account.measured = account.cgroup.tightest()

    def note_ranks_read(self) -> None:
        """Their processes have been read together with the last measurement."""
        for account in self._groups():
            account.used_when_shared_out = account.measured.used if account.measured else math.inf

    def read(self, now: float) -> Iterator[pb.Warning]:
        """Shares out what was last measured among the ranks, and judges it."""
        for account, ranks in self._groups().items():
            if not (memory := account.measured):
                continue
            unexplained = int(max(memory.used - account.used_when_shared_out, 0))
            account.latest = facts = MemoryFacts(memory, _shares(ranks, memory), unexplained=unexplained)
            left = account.forecast.seconds_left(memory.used, memory.limit, now)
            if left is not None or memory.used >= ALL_BUT_FULL * memory.limit:
                how = "is nearly full" if left is None else f"will run out in {roughly(left)} at this rate"
                text = f"memory on {self._host} {how}: {part_of(memory.used, memory.limit)} is in use"
                if memory.is_soft:
                    text += ", and past that limit, which is the cgroup's memory.high, the kernel slows the ranks down"
                text = "; ".join(filter(None, (text, describe_holders(facts))))
                yield pb.Warning(kind=WarningKind.MEMORY, text=text, share=memory.used / (memory.limit or 1))
            # A pool that has lost a worker waits for it for ever, and no failure would ever tell why.
            left_behind = [one.number for one in ranks if one.runs and one.number in account.bereaved]
            if left_behind and _HELPER_SECONDS / 2 <= now - account.killed_at <= _HELPER_SECONDS:
                text = (
                    f"the kernel has killed a process of {name_ranks(left_behind)} on {self._host} for want of memory; "
                    "the rank goes on, and may wait for it for ever"
                )
                yield pb.Warning(kind=WarningKind.OOM_KILL, text=text)

    def facts(self, rank: Rank, now: float) -> MemoryFacts:
        self.count_kills(now)
        account = self._account(rank)
        was_killed, has_seen_kill = rank.number in account.victims, now - account.killed_at <= _HELPER_SECONDS
        before = account.before_kill if was_killed or has_seen_kill else account.latest
        # A process may be started and killed between two readings. Then only the moment speaks for it.
        has_lost_unseen = not rank.helpers and now - account.killed_at <= _AT_ONCE_SECONDS
        return replace(
            before,
            was_killed=was_killed,
            has_seen_kill=has_seen_kill,
            has_lost_script=has_seen_kill and rank.number in account.bereaved,
            has_lost_helper=has_lost_unseen or (has_seen_kill and rank.number in account.thinned),
        )

    def _groups(self) -> dict[_Account, list[Rank]]:
        groups: dict[_Account, list[Rank]] = {}
        for rank in self._ranks:
            groups.setdefault(self._account(rank), []).append(rank)
        return groups

    def _account(self, rank: Rank) -> _Account:
        if (membership := rank.membership or self._own) not in self._accounts:
            self._accounts[membership] = _Account(membership)
        return self._accounts[membership]


def describe_holders(facts: MemoryFacts, verb: str = "holds", shown: int = 4) -> str:
    """The largest first, as in `rank 1 holds 420 MiB, rank 0 12 MiB`."""
    largest = sorted(facts.held.items(), key=lambda pair: -pair[1])
    if not (largest and largest[0][1] and facts.memory):
        return ""
    (first, most), rest = largest[0], largest[shown:]
    parts = [f"rank {first} {verb} {size(most)}", *(f"rank {rank} {size(held)}" for rank, held in largest[1:shown])]
    if rest:
        parts.append(f"{name_ranks(rank for rank, _ in rest)} up to {size(rest[0][1])}")
    if facts.others > facts.memory.limit / 4:
        parts.append(f"other processes and shared memory {size(facts.others)}")
    return ", ".join(parts)


def _may_be_ours(account: _Account) -> bool:
    """The whole machine's count includes the kills in other jobs' cgroups."""
    memory = account.latest.memory
    return account.cgroup.counts_own_kills or (memory is not None and memory.used >= _LIKELY_SHARE * memory.limit)


def _has_lost_script(rank: Rank) -> bool:
    """Behind a wrapper, a script that has no probe, or has gone, is known only as the largest process."""
    return any(map(processes.is_dying, filter(None, (rank.script(), rank.largest))))


def _shares(ranks: Collection[Rank], memory: Memory) -> dict[int, int]:
    """A page that forked processes share counts for each of them, so the sum may be more than is in use."""
    held = {rank.number: rank.held for rank in ranks if rank.runs}
    scale = min(memory.used / (sum(held.values()) or 1), 1)
    return {number: int(size * scale) for number, size in held.items()}
