"""Compares what hosts say of their code, configuration and machines, and names the odd ones.

A fact is compared only among the hosts that state it. So a package that only rank 0 loads, or a file that has the
host's own name, is no difference.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tracker.core.checks.finding import MOST_FINDINGS, Finding, Names, name_hosts
from tracker.core.model.context import Alarm, Context
from tracker.core.model.member import Member
from tracker_proto import limits
from tracker_proto.kinds import WarningKind
from tracker_proto.v1.preflight_pb2 import Fact, Facts
from worker._common.text import natural_key, some

_LOADING_SECONDS = 10.0  # How long the other hosts get to load what two of them differ in.
_DIFFERENCES_SHOWN = 8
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
    """It concludes when all have spoken on a disputed topic, or when the rest have had their time."""

    def __init__(
        self,
        context: Context,
        launchers: Sequence[Member],
        told: set[tuple[Topic, str]],
        on_findings: Callable[[list[Finding]], None],
    ) -> None:
        """`told` has each topic with the hosts that were already named for it. This adds to it."""
        self._launchers = len(launchers)
        self._names = Names(launchers)
        self._told = told
        self._on_findings = on_findings
        self._disputed: set[Topic] = set()
        self._sides: dict[Topic, dict[str, list[str]]] = {}
        self._stated: Counter[str] = Counter()
        self._deadline = Alarm(context)

    def hear(self, member: Member, facts: Facts) -> None:
        host, is_ripe = self._names.of(member), False
        role, program = facts.role[: limits.NAME_BYTES], facts.program[: limits.NAME_BYTES]
        stated = facts.facts[: max(limits.FACTS - self._stated[member.id], 0)]
        self._stated[member.id] += len(stated)
        for fact in stated:
            topic = Topic(role, program, fact.kind, fact.name)
            if topic not in self._sides and len(self._sides) >= limits.COMPARED_TOPICS:
                continue
            sides = self._sides.setdefault(topic, {})
            sides.setdefault(fact.value, []).append(host)
            if len(sides) > 1:
                if not self._disputed:
                    self._deadline.set(_LOADING_SECONDS, self.conclude)
                self._disputed.add(topic)
                # With as many sides as hosts, a sum for each answer would make the work quadratic.
                is_ripe |= len(self._stated) >= self._launchers and sum(map(len, sides.values())) >= self._launchers
        if is_ripe:
            self.conclude()

    def conclude(self) -> None:
        """Gives one finding for each set of hosts that differ in the same ways."""
        if not self._disputed:
            return
        self._deadline.cancel()
        by_host: defaultdict[str, list[_Difference]] = defaultdict(list)
        for topic in sorted(self._disputed):
            for host, difference in _differences(topic, self._sides[topic]):
                if (topic, host) not in self._told:
                    self._told.add((topic, host))
                    by_host[host].append(difference)
        self._disputed.clear()
        alike: defaultdict[tuple[tuple[Topic, str], ...], list[str]] = defaultdict(list)
        for host in sorted(by_host, key=natural_key):
            alike[tuple((one.topic, one.value) for one in by_host[host])].append(host)
        findings = [_finding(hosts, by_host[hosts[0]]) for hosts in alike.values()]
        findings.sort(key=lambda finding: not finding.fails_strict)
        self._on_findings(self._names.spare_namesakes(findings[:MOST_FINDINGS]))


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
    odd, usual = name_hosts(hosts), min((one.usual_hosts for one in differences), key=len)
    clauses = [_clause(one) for one in differences[:_DIFFERENCES_SHOWN]]
    rest = f"; and {len(differences) - len(clauses):,} more" if differences[len(clauses) :] else ""
    verb = "differ" if hosts[1:] else "differs"
    text = f"{odd} {verb} from {name_hosts(usual)}: {'; '.join(clauses)}{rest}"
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
