"""One check of the links between a group's machines: launchers listen, dial, and dial again where that has failed.

Each chosen pair is dialled both ways, and the work is linear in the hosts.

A link counts only if the launchers at both its ends have answered in that round. So one that is frozen or gone makes
its links unknown, and never bad.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from tracker.core.checks import faults, wording
from tracker.core.checks.faults import Link, Miss
from tracker.core.checks.finding import MOST_FINDINGS, Finding, Names
from tracker.core.model.context import Alarm, Context
from tracker.core.model.member import Member
from tracker_proto.addresses import as_ip, is_loopback
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.preflight_pb2 import Check, Checked, Dialled, Dials, Endpoint, Listening, Opening

ALL_PAIRS_UP_TO = 12
SURVEY_SECONDS = 3.0
_DIAL_SECONDS = (0.4, 1.25)
"""By round. The first only picks out suspects. The second outlasts the second after which TCP repeats a lost call."""
_SLACK_SECONDS = 1.5


class NetworkCheck:
    def __init__(
        self,
        context: Context,
        request: int,
        members: Sequence[Member],
        is_present: Callable[[Member], bool],
        newcomers: Collection[str] | None = None,
    ) -> None:
        """`members` are in rank order. Before a start, `newcomers` has the ids of those whose links are wanted."""
        self.request = request
        self.findings: list[Finding] | None = None
        """There once the check is over."""
        self._context = context
        self._names = Names(members)
        self._is_present = is_present
        self._launchers = [member for member in members if member.is_launcher and is_present(member)]
        by_machine = {member.join.machine_id: member for member in reversed(self._launchers)}
        self._dialers = [member for member in self._launchers if by_machine[member.join.machine_id] is member]
        self._new_machines = {
            one.join.machine_id for one in self._launchers if newcomers is None or one.id in newcomers
        }
        self._leader = members[0] if newcomers is not None else None  # Later, MASTER_PORT is rank 0's.
        self._awaited = {member.id for member in self._launchers}
        self._listening: dict[str, Listening] = {}
        self._hosts: list[Member] = []  # The dialers that listen. Links go by their places here.
        self._round = 0
        self._targets: dict[int, list[int]] = {}
        self._answers: dict[str, Dialled] = {}
        self._results: dict[Link, Miss | None] = {}
        self._master_misses: dict[int, Miss] = {}
        self._heard_in_time: set[str] = set()  # Those whose answer came while MASTER_PORT was still ours.
        self._deadline = Alarm(context)
        self._deadline.set(SURVEY_SECONDS, self._go_on)
        if newcomers is None and len(self._dialers) < 2:
            self._conclude()
        else:
            self._open(_landmarks(members), is_before_start=newcomers is not None)

    def hear(self, member: Member, checked: Checked) -> None:
        is_due = checked.dialled.round == self._round and checked.WhichOneof("kind") in ("listening", "dialled")
        if not (is_due and checked.request == self.request and member.id in self._awaited):
            return
        self._awaited.remove(member.id)
        if self._round:
            self._answers[member.id] = checked.dialled
            if self._leader:
                self._heard_in_time.add(member.id)
        else:
            self._listening[member.id] = _completed(checked.listening, member, leads=member is self._leader)
        if not self._awaited:
            self._go_on()

    def give_up_master_port(self) -> None:
        """The ranks start, and the rest of the check goes on beside them."""
        self._leader = None

    def close(self) -> None:
        if self.findings is None:
            self.findings = []
            self._awaited.clear()
            self._deadline.cancel()
            self._send(self._dialers, Check(is_over=True))

    def _open(self, landmarks: list[str], is_before_start: bool) -> None:
        dialers, by_part = set(self._dialers), defaultdict(list)
        for member in self._launchers:
            by_part[member in dialers and len(dialers) > 1, member is self._leader].append(member)
        for (listens, leads), members in by_part.items():
            opening = Opening(is_before_start=is_before_start, listens=listens, leads=leads, landmarks=landmarks)
            self._send(members, Check(opening=opening))

    def _go_on(self) -> None:
        if self._round:
            self._take_answers()
            failed = {link for link, miss in self._results.items() if miss}
            failed |= {(miss.source, miss.target) for miss in self._master_misses.values()}
            links = _second_round(len(self._hosts), failed) if self._round == 1 else set()
        else:
            self._hosts = [one for one in self._dialers if self._listening.get(one.id, Listening()).endpoints]
            new = [number for number, host in enumerate(self._hosts) if host.join.machine_id in self._new_machines]
            links = _first_round(len(self._hosts), new)
        if links:
            self._dial(links)
        else:
            self._conclude()

    def _dial(self, links: set[Link]) -> None:
        seconds = _DIAL_SECONDS[self._round]
        self._round += 1
        # One that only listens must answer too. In rank order, a large job's hosts lie close together in memory.
        self._targets = {host: [] for host in sorted({host for link in links for host in link})}
        for source, target in links:
            self._targets[source].append(target)
        self._awaited, self._answers, self._heard_in_time = {self._hosts[one].id for one in self._targets}, {}, set()
        self._deadline.set(2 * seconds + _SLACK_SECONDS, self._go_on)
        peers = {one: Dials.Peer(number=one, listening=self._listening[self._hosts[one].id]) for one in self._targets}
        for source, targets in self._targets.items():
            dials = Dials(round=self._round, seconds=seconds, peers=[peers[target] for target in sorted(targets)])
            self._send([self._hosts[source]], Check(dials=dials))

    def _take_answers(self) -> None:
        hosts = self._hosts
        heard = {one for one in self._targets if hosts[one].id in self._answers and self._is_present(hosts[one])}
        for source, targets in self._targets.items():
            for target in targets:
                self._results.pop((source, target), None)
            if source not in heard:
                continue
            outcomes: defaultdict[int, dict[int, Dialled.Outcome.ValueType]] = defaultdict(dict)
            for miss in self._answers[hosts[source].id].misses:
                outcomes[miss.peer][miss.endpoint] = miss.outcome
            for target in targets:
                if target in heard:
                    self._take(source, target, outcomes.get(target, {}))

    def _take(self, source: int, target: int, outcomes: dict[int, "Dialled.Outcome.ValueType"]) -> None:
        if not (outcomes or self._master_misses):  # As on nearly every link.
            self._results[source, target] = None
            return
        missed, is_known, detour = [], True, None
        for place, endpoint in enumerate(self._listening[self._hosts[target].id].endpoints):
            outcome = outcomes.get(place, Dialled.REACHED)
            if endpoint.use == Endpoint.MASTER:
                self._take_master(Miss(source, target, (endpoint,), outcome))
            elif endpoint.use == Endpoint.ROUTE:
                detour = endpoint if outcome == Dialled.REACHED else None
            elif outcome == Dialled.UNKNOWN:
                is_known = False
            elif outcome != Dialled.REACHED:
                missed.append((endpoint, outcome))
        if missed:
            endpoints = tuple(endpoint for endpoint, _ in missed)
            other = detour.interface if detour and detour.interface != endpoints[0].interface else ""
            self._results[source, target] = Miss(source, target, endpoints, missed[0][1], other)
        elif is_known:
            self._results[source, target] = None

    def _take_master(self, miss: Miss) -> None:
        if miss.outcome == Dialled.REACHED:
            self._master_misses.pop(miss.source, None)
        elif miss.outcome != Dialled.UNKNOWN and self._hosts[miss.source].id in self._heard_in_time:
            self._master_misses[miss.source] = miss

    def _conclude(self) -> None:
        self.close()
        hosts, names = self._hosts, [self._names.of(host) for host in self._hosts]
        master_misses = [
            miss for _, miss in sorted(self._master_misses.items()) if self._is_present(hosts[miss.target])
        ]
        found = faults.find(self._results, master_misses)
        findings = [wording.describe(fault, names) for fault in found[:MOST_FINDINGS]]
        findings += wording.mixed_families(zip(names, (self._listening[host.id] for host in hosts), strict=True))
        self.findings = self._names.spare_namesakes(findings)

    def _send(self, members: Iterable[Member], check: Check) -> None:
        check.request = self.request
        self._context.send(members, pb.Down(check=check.SerializeToString()))


def _first_round(size: int, hosts: Iterable[int]) -> set[Link]:
    """Neighbours carry a ring's traffic, and a host far down the list is probably behind another switch."""
    return _links(size, hosts, range(1, size) if size <= ALL_PAIRS_UP_TO else (1, size // 3))


def _second_round(size: int, failed: set[Link]) -> set[Link]:
    """The failed links again, and other partners for both their ends, which tell a bad host from its partner."""
    suspects = {host for link in failed for host in link}
    return failed | _links(size, suspects, () if size <= ALL_PAIRS_UP_TO else (2, size // 2))


def _links(size: int, hosts: Iterable[int], distances: Iterable[int]) -> set[Link]:
    steps = {step % size for distance in distances for step in (distance, -distance)}
    outward = {(host, (host + step) % size) for host in hosts for step in steps}
    return outward | {(target, source) for source, target in outward}


def _landmarks(members: Sequence[Member]) -> list[str]:
    found: dict[str, str] = {}
    for member in members:
        for address in (member.origin, member.join.host):
            if as_ip(address) and not is_loopback(address):
                found[member.join.machine_id or member.join.machine] = address
        if len(found) == 2:
            break
    return list(found.values())


def _completed(listening: Listening, member: Member, leads: bool) -> Listening:
    completed = Listening(secret=listening.secret)
    for endpoint in listening.endpoints:
        if endpoint.use != Endpoint.MASTER:
            completed.endpoints.append(endpoint)
        elif leads:
            completed.endpoints.add(use=Endpoint.MASTER, address=member.join.host, port=member.join.free_port)
    return completed
