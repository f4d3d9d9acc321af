"""What a check has found, and what it calls the hosts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracker.core.model.member import Member
from tracker_proto.kinds import WarningKind
from worker._common.text import some

MOST_FINDINGS = 8


@dataclass(frozen=True)
class Finding:
    kind: WarningKind
    subject: str
    """It is equal whenever the same fault is found again, although ports and partners change."""
    text: str
    culprits: tuple[str, ...] = ()
    """The hosts that the check singles out."""
    avoidable_without: tuple[str, ...] = ()
    """The fault is gone if these hosts are. Empty if no such hosts are known."""
    fails_strict: bool = True


class Names:
    """Clones of one image often share a name, so an address tells them apart."""

    def __init__(self, members: Sequence[Member]) -> None:
        machines: defaultdict[str, dict[str, Member]] = defaultdict(dict)
        for member in members:
            if member.join.machine_id:
                machines[member.join.machine].setdefault(member.join.machine_id, member)
        self._longer = {
            (name, machine_id): f"{name} ({member.join.host or member.origin})"
            for name, namesakes in machines.items()
            if len(namesakes) > 1
            for machine_id, member in namesakes.items()
        }

    def of(self, member: Member) -> str:
        return self._longer.get((member.join.machine, member.join.machine_id), member.join.machine)

    def spare_namesakes(self, findings: Sequence[Finding]) -> list[Finding]:
        """Hosts are blamed and left out by name, which would hit the good ones of that name too."""
        shared = set(self._longer.values())
        return [
            finding
            if shared.isdisjoint(finding.culprits + finding.avoidable_without)
            else replace(finding, culprits=(), avoidable_without=())
            for finding in findings
        ]


def name_hosts(hosts: Sequence[str]) -> str:
    return some(hosts, shown=4)
