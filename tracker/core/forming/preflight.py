"""When the hosts of a job are checked, and what follows. It is loaded only for a job of several machines.

With `warn`, a group waits briefly for its check, which then goes on beside the ranks. With `strict`, it waits for the
result, and does not form with a fault. A stall or a failure for which no rank is missing has the network checked again.
Nothing here is journalled: a tracker that resumes only checks once more.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

from google.protobuf.message import DecodeError

from tracker.core.blame import network as blame
from tracker.core.checks.finding import Finding
from tracker.core.checks.network import SURVEY_SECONDS, NetworkCheck
from tracker.core.checks.sameness import Comparison, Topic
from tracker.core.diagnosis.observations import Observations
from tracker.core.group.seats import Seats
from tracker.core.healing import policy
from tracker.core.model.context import Alarm, Context
from tracker.core.model.member import Member
from tracker.core.model.rules import Rules
from tracker.core.progress.warnings import Warnings
from tracker_proto import limits
from tracker_proto.addresses import as_ip
from tracker_proto.errors import ProtocolError
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.preflight_pb2 import Checked, Dialled, Endpoint, Fact
from worker._common.text import some

LONGEST_DELAY = 1.9
_RECHECK_GAP = 30.0
_OUTCOMES, _USES, _KINDS = (frozenset(enum.values()) for enum in (Dialled.Outcome, Endpoint.Use, Fact.Kind))


class Preflight:
    def __init__(
        self, context: Context, rules: Rules, is_present: Callable[[Member], bool], warnings: Warnings
    ) -> None:
        self._context = context
        self._rules = rules
        self._is_present = is_present
        self._warnings = warnings
        self.is_holding = False
        self.objections: list[Finding] = []
        """With `strict`, why the group must not form as it is."""
        self.may_await_spares = False
        self._is_strict = rules.preflight == "strict"
        self._requests = 0
        self._start: NetworkCheck | None = None  # The check before a generation, until its findings are taken.
        self._recheck: NetworkCheck | None = None
        self._checked: set[str] = set()
        self._awaited_facts: set[str] = set()
        self._held_since = math.inf
        self._mismatches: list[Finding] = []
        self._known_at_start: set[str] = set()
        self._told: set[tuple[Topic, str]] = set()
        self._at_start = self._loaded = Comparison(context, (), self._told, self._tell)
        self._hold, self._facts_deadline = Alarm(context), Alarm(context)
        self._stall: pb.Stall | None = None
        self._rechecked_at = -math.inf
        self._failure: pb.Failure | None = None

    # ---- Before a generation ----

    def holds(self, members: Sequence[Member]) -> bool:
        """Whether this group, which is in rank order, must wait. If not, it forms."""
        launchers = [member for member in members if member.is_launcher]
        carried = () if self._is_strict else self._checked
        newcomers = {one.id for one in launchers if one.id not in self._checked and one.join.previous not in carried}
        self._checked = {launcher.id for launcher in launchers}
        if newcomers:
            self._begin(members, newcomers)
        if not self.is_holding:
            self._loaded = Comparison(self._context, launchers, self._told, self._tell)
            if self._recheck:
                self._recheck.close()
            self._recheck, self._rechecked_at, self._held_since = None, -math.inf, math.inf
        return self.is_holding

    def hear(self, member: Member, data: bytes) -> None:
        checked = _read_answer(data)
        if checked.HasField("loaded"):
            self._loaded.hear(member, checked.loaded)
        elif checked.HasField("facts"):
            if self._start and checked.request == self._start.request and member.id in self._awaited_facts:
                self._awaited_facts.remove(member.id)
                self._at_start.hear(member, checked.facts)
        elif check := self._start or self._recheck:
            check.hear(member, checked)

    def advance(self) -> None:
        """Runs after every event and timer."""
        if not self._start or (faults := self._start.findings) is None or self._awaited_facts:
            return
        self._start = None
        self._known_at_start.update(finding.subject for finding in faults)
        self._tell(faults)
        self._at_start.conclude()
        if self._is_strict:
            self.objections = [finding for finding in faults + self._mismatches if finding.fails_strict]
        if self.objections:
            self._checked.clear()  # Whoever is left is checked again, with those that take the free seats.
            self.may_await_spares = self._rules.spares > 0 and self._is_avoidable
            self._hold.set(self._rules.last_call, lambda: setattr(self, "may_await_spares", False))
        else:
            self.release()

    def leave_out_faults(self, history: journal.History, standing: policy.Standing) -> journal.History | None:
        """Drops the objections, and returns the history with their hosts excluded. None if the job needs those."""
        hosts = {host: finding for finding in self.objections for host in finding.avoidable_without}
        if not (self._is_avoidable and policy.can_do_without(hosts, self._rules, standing)):
            if self.may_await_spares:
                self._tell_of_waiting(some(list(hosts)))
            return None
        after = copy.deepcopy(history)
        for host, finding in hosts.items():
            after.excluded.add(host=host, why=f"--preflight strict has found that {finding.text}")
        self.release()
        return after

    @property
    def refusal(self) -> pb.Down:
        return pb.Down(
            stopped=f"before its ranks started, because --preflight strict has found that {self.objections[0].text}"
        )

    def hurry(self) -> None:
        """Somebody's time to join is up, and `warn` must not be why."""
        if not self._is_strict:
            self.release()

    def release(self) -> None:
        self.is_holding, self.objections = False, []
        self._hold.cancel()
        if self._start:
            self._start.give_up_master_port()

    def _begin(self, members: Sequence[Member], newcomers: set[str]) -> None:
        self._start = self._check(members, newcomers)
        self._awaited_facts, self._mismatches = set(self._checked), []
        self._facts_deadline.set(SURVEY_SECONDS, self._awaited_facts.clear)
        if self._is_strict:  # A difference that was told of an earlier group still counts against this one.
            self._told = set()
        launchers = [member for member in members if member.is_launcher]
        self._at_start = Comparison(self._context, launchers, self._told, self._take_mismatches)
        if self._context.awake - self._held_since > 2 * LONGEST_DELAY:  # That group fell apart, and this is another.
            self._held_since = math.inf
        self._held_since = min(self._held_since, self._context.awake)
        left = math.inf if self._is_strict else self._held_since + LONGEST_DELAY - self._context.awake
        self.is_holding = True
        self._hold.set(left, self.release)
        if left <= 0:
            self.release()

    @property
    def _is_avoidable(self) -> bool:
        return all(finding.avoidable_without for finding in self.objections)

    def _tell_of_waiting(self, hosts: str) -> None:
        """Every seat is taken, so nothing else would say why the group does not form."""
        text = f"--preflight strict waits up to {self._rules.last_call:g} s for a spare to take the place of {hosts}"
        self._warnings.hear(pb.Warning(kind=WarningKind.PREFLIGHT, subject=hosts, text=text), "", 0)

    def _take_mismatches(self, findings: list[Finding]) -> None:
        self._mismatches += findings
        self._tell(findings)

    # ---- While it runs ----

    def follow(self, stall: pb.Stall | None, seats: Seats, seen: Observations) -> None:
        """Runs after every event and timer of a running group."""
        if self._recheck and self._recheck.findings is not None:
            if (findings := self._take_recheck(seen)) and stall:
                stall.why += f". A fresh check finds that {findings[0].text}"
        elif stall and stall is not self._stall and not (self._start or self._recheck):
            self._stall = stall
            is_due = self._context.awake - self._rechecked_at >= _RECHECK_GAP
            if is_due and blame.may_explain_stall(stall, seen.scene()):
                self._recheck, self._rechecked_at = self._check(seats.owners), self._context.awake

    def delays(self, failure: pb.Failure, seats: Seats, seen: Observations) -> bool:
        """Whether the verdict must wait for a check. Once that is over, `failure` has what it found."""
        self._loaded.conclude()  # A difference may be the cause, and the job may end before the rest have spoken.
        if failure is not self._failure:
            if not blame.may_explain_failure(failure, seen.scene()):
                return False
            if self._start:  # It is about to end, and only it has tried MASTER_PORT.
                return True
            self._failure, self._recheck = failure, self._check(seats.owners)
        if self._recheck and self._recheck.findings is None:
            return True
        if findings := self._take_recheck(seen):
            blame.blame(failure, findings, seats)
        return False

    def _take_recheck(self, seen: Observations) -> list[Finding]:
        check, self._recheck = self._recheck, None
        findings = blame.relevant((check and check.findings) or [], self._known_at_start, seen.scene())
        self._tell(dataclasses.replace(finding, subject=f"{finding.subject} again") for finding in findings)
        return findings

    def _check(self, members: Sequence[Member], newcomers: set[str] | None = None) -> NetworkCheck:
        """A launcher takes part in one check at a time."""
        for earlier in filter(None, (self._start, self._recheck)):
            earlier.close()
        self._start = self._recheck = None
        self._requests += 1
        return NetworkCheck(self._context, self._requests, members, self._is_present, newcomers)

    def _tell(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            host = finding.culprits[0] if len(finding.culprits) == 1 else ""
            self._warnings.hear(pb.Warning(kind=finding.kind, subject=finding.subject, text=finding.text), host, 0)


def _read_answer(data: bytes) -> Checked:
    """Other launchers will dial its addresses, and people will read its names. Raises ProtocolError."""
    try:
        checked = Checked.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the answer to a check is malformed: {error}") from None
    endpoints = checked.listening.endpoints
    if len(data) > limits.CHECK_BYTES or len(endpoints) > limits.CHECKED_ENDPOINTS:
        raise ProtocolError("the answer to a check is too large")
    if len(checked.listening.secret) > limits.NAME_BYTES or not all(map(_is_sound, endpoints)):
        raise ProtocolError("a launcher may listen only at an IP address and a port")
    uses, outcomes = {one.use for one in endpoints}, {miss.outcome for miss in checked.dialled.misses}
    kinds = {fact.kind for fact in (*checked.facts.facts, *checked.loaded.facts)}
    if not (uses <= _USES and outcomes <= _OUTCOMES and kinds <= _KINDS):
        raise ProtocolError("the answer to a check holds a value that the protocol does not have")
    for facts in (checked.facts.facts, checked.loaded.facts):
        for place in reversed(range(len(facts))):
            if len(facts[place].name) + len(facts[place].value) > 2 * limits.NAME_BYTES:
                del facts[place]
    return checked


def _is_sound(endpoint: Endpoint) -> bool:
    is_address = not endpoint.address or as_ip(endpoint.address) is not None
    return is_address and endpoint.port <= 65535 and len(endpoint.interface) <= limits.NAME_BYTES
