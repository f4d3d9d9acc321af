"""Compares what hosts say of their code, configuration and machines, and names the odd ones.

A fact is compared only among the hosts that state it. So a package that only rank 0 loads, or a file that has the
host's own name, is no difference.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tracker.core.checks.finding import Finding
from tracker_proto import limits
from tracker_proto.kinds import WarningKind
from tracker_proto.v1.preflight_pb2 import Fact, Facts
from worker._common.text import natural_key, some

_HOSTS_SHOWN, _DIFFERENCES_SHOWN, _FINDINGS = 4, 8, 8
_MUST_AGREE = (Fact.FILE, Fact.PACKAGE, Fact.PYTHON, Fact.VARIABLE)
_TITLES = {Fact.PYTHON: "Python", Fact.DRIVER: "the GPU driver", Fact.GPU: "the GPU"}


class Topic(NamedTuple):
    role: str
    program: str
    kind: "Fact.Kind.ValueType"
    name: str


class _Difference(NamedTuple):
    topic: Topic
    value: str
    usual_value: str
    usual_hosts: list[str]
    is_outvoted: bool


class Comparison:
    def __init__(self, launchers: int, told: set[tuple[Topic, str]]) -> None:
        """`told` has each topic with the hosts that were already named for it. This adds to it."""
        self.disputed: set[Topic] = set()
        self.is_ripe = False
        """Every launcher has spoken on some disputed topic."""
        self._launchers = launchers
        self._told = told
        self._sides: dict[Topic, dict[str, list[str]]] = {}
        self._stated: Counter[str] = Counter()

    def add(self, member_id: str, host: str, facts: Facts) -> None:
        role, program = facts.role[: limits.NAME_BYTES], facts.program[: limits.NAME_BYTES]
        stated = facts.facts[: max(limits.FACTS - self._stated[member_id], 0)]
        self._stated[member_id] += len(stated)
        for fact in stated:
            topic = Topic(role, program, fact.kind, fact.name)
            if topic not in self._sides and len(self._sides) >= limits.COMPARED_TOPICS:
                continue
            sides = self._sides.setdefault(topic, {})
            sides.setdefault(fact.value, []).append(host)
            if len(sides) > 1:
                self.disputed.add(topic)
                # With as many sides as hosts, a sum for each answer would make the work quadratic.
                self.is_ripe |= (
                    len(self._stated) >= self._launchers and sum(map(len, sides.values())) >= self._launchers
                )

    def take_findings(self) -> list[Finding]:
        """One for each set of hosts that differ in the same ways."""
        by_host: defaultdict[str, list[_Difference]] = defaultdict(list)
        for topic in sorted(self.disputed):
            for host, difference in _differences(topic, self._sides[topic]):
                if (topic, host) not in self._told:
                    self._told.add((topic, host))
                    by_host[host].append(difference)
        self.disputed, self.is_ripe = set(), False
        alike: defaultdict[tuple[tuple[Topic, str], ...], list[str]] = defaultdict(list)
        for host in sorted(by_host, key=natural_key):
            alike[tuple((one.topic, one.value) for one in by_host[host])].append(host)
        findings = [_finding(hosts, by_host[hosts[0]]) for hosts in alike.values()]
        return sorted(findings, key=lambda finding: not finding.fails_strict)[:_FINDINGS]


def _differences(topic: Topic, sides: dict[str, list[str]]) -> Iterable[tuple[str, _Difference]]:
    hosts = {value: sorted(set(named), key=natural_key) for value, named in sides.items()}
    usual, *odd = sorted(hosts, key=lambda value: (-len(hosts[value]), natural_key(hosts[value][0])))
    is_each_its_own = len(hosts[usual]) == 1
    differs_within_host = sum(map(len, hosts.values())) > len({host for named in hosts.values() for host in named})
    if differs_within_host or (is_each_its_own and _may_be_hosts_own(topic, list(hosts))):
        return
    for value in odd:
        difference = _Difference(topic, value, usual, hosts[usual], len(hosts[usual]) > len(hosts[odd[0]]))
        yield from ((host, difference) for host in hosts[value])


def _may_be_hosts_own(topic: Topic, values: list[str]) -> bool:
    """What differs on every host is meant to, if it is a shard of data, an index, or a file on each of many hosts."""
    if topic.kind == Fact.ARGUMENT:
        return len(values) > 2 or _may_be_places(*values)
    return topic.kind == Fact.DATA or (topic.kind == Fact.FILE and len(values) > 3)


def _may_be_places(first: str, second: str) -> bool:
    """An index or an offset begins at 0, or goes up by one. Batches of 32 and 64 do neither."""
    return first.isdecimal() and second.isdecimal() and ("0" in (first, second) or abs(int(first) - int(second)) == 1)


def _finding(hosts: list[str], differences: list[_Difference]) -> Finding:
    odd, usual = some(hosts, shown=_HOSTS_SHOWN), min((one.usual_hosts for one in differences), key=len)
    clauses = [_clause(one) for one in differences[:_DIFFERENCES_SHOWN]]
    rest = f"; and {len(differences) - len(clauses):,} more" if differences[len(clauses) :] else ""
    verb = "differ" if hosts[1:] else "differs"
    text = f"{odd} {verb} from {some(usual, shown=_HOSTS_SHOWN)}: {'; '.join(clauses)}{rest}"
    grave = [one for one in differences if one.topic.kind in _MUST_AGREE and _exists_on_both(one)]
    culprits = tuple(hosts) if all(one.is_outvoted for one in grave or differences) else ()
    subject = f"{odd} {some([one.topic.name or str(one.topic.kind) for one in differences])}"
    return Finding(WarningKind.MISMATCH, subject, text, culprits, culprits, fails_strict=bool(grave))


def _exists_on_both(difference: _Difference) -> bool:
    """A file that only a few hosts have may be an earlier run's output. One that only a few lack is not."""
    return difference.topic.kind != Fact.FILE or bool(difference.usual_value)


def _clause(difference: _Difference) -> str:
    topic, value, usual = difference[:3]
    if topic.kind not in (Fact.FILE, Fact.DATA):
        return f"{_TITLES.get(topic.kind, topic.name)} is {value}, not {usual}"
    if value and usual:
        return f"{topic.name} has other contents"
    return f"{topic.name} {'exists only there' if value else 'is missing'}"
