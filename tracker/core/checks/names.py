"""What to call the machines of a group. Clones of one image often share a name, so an address tells them apart."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from tracker.core.checks.finding import Finding
from tracker.core.model.member import Member


class Names:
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
            else dataclasses.replace(finding, culprits=(), avoidable_without=())
            for finding in findings
        ]
