"""Why a rank has failed, as values: a `Cause`, and the kind, consequence and symptom that the core decides on.

The server has reports classified before `redact` touches their text. From then on, the text is only shown.
"""

import abc
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tracker_proto import kinds, limits
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1 import vitals_pb2
from worker._common import consequences
from worker._common.text import cut, encodable

_PARTICULARS = re.compile(r"0x[0-9a-f]+|\d+")
_SET_UP = re.compile(
    r'(?:distributed_c10d|jax/_src/distributed)\.py", line \d+, in (?:init_process_group|initialize)$', re.M
)
_SYMPTOM_CHARS = 200
# A symptom is journalled, and its text may hold a secret. A digest this short is shared by countless texts.
_SYMPTOM_BYTES = 2
_DECIDED = frozenset(pb.Consequence.values()) - {pb.CONSEQUENCE_UNKNOWN}
_LEAST_ORIGINAL_CHARS = 200


class Evidence(abc.ABC):
    """What is known of a failure beyond its own error."""

    @abc.abstractmethod
    def words(self) -> str: ...

    @abc.abstractmethod
    def sentence(self, original: str) -> str: ...


class Explanation(Evidence):
    """It says why the rank has failed, which is therefore nobody's victim."""

    kind: ClassVar["pb.FailureKind.ValueType"] = pb.KIND_UNKNOWN
    """Without one, the failure keeps the kind that it showed as."""

    def sentence(self, original: str) -> str:
        return f"{self.words()}. It showed as: {original}"

    def about_host(self) -> vitals_pb2.Evidence:
        """What decides whether the failure counts against its host."""
        return vitals_pb2.Evidence()


class Remark(Evidence):
    """It may help the reader, and decides nothing."""

    def sentence(self, original: str) -> str:
        return f"{original}; {self.words()}"


@dataclass(frozen=True)
class GroupFault(Explanation):
    """It lies between the ranks, as in their network, and the error is only how the `witness` has met it."""

    text: str
    witness: str

    def words(self) -> str:
        return self.text

    def sentence(self, original: str) -> str:
        return f"{self.text}. For {self.witness}, it showed as: {original}"


@dataclass(frozen=True)
class Cause:
    kind: "pb.FailureKind.ValueType"
    original: str
    """The error as it showed."""
    evidence: Evidence | None = None

    @classmethod
    def of(cls, shown_as: "pb.FailureKind.ValueType", original: str, evidence: Evidence | None) -> "Cause":
        return cls((evidence.kind or shown_as) if isinstance(evidence, Explanation) else shown_as, original, evidence)

    def words(self) -> str:
        """A long error gives way to the evidence."""
        if not self.evidence:
            return encodable(cut(self.original, limits.CAUSE_CHARS))
        room = max(limits.CAUSE_CHARS - len(self.evidence.sentence(cut(self.original, 0))), _LEAST_ORIGINAL_CHARS)
        return encodable(cut(self.evidence.sentence(cut(self.original, room)), limits.CAUSE_CHARS))

    def write_to(self, report: pb.Exit | pb.Raised | pb.Failure) -> None:
        """The values are settled with the words, so that nothing need be read back from those."""
        report.kind, report.cause = self.kind, self.words()
        if self.kind in kinds.OF_MACHINES:
            report.symptom = symptom_of_kind(self.kind)
        elif self.evidence and not report.symptom and self.kind != pb.KIND_SILENCE:
            report.symptom = _symptom_of(self.original, report)
        if isinstance(self.evidence, Explanation):
            report.consequence = pb.CONSEQUENCE_NONE
            report.evidence.CopyFrom(self.evidence.about_host())


def classify(report: pb.Exit | pb.Failure, last_lines: Sequence[str]) -> None:
    """Fills in what the sender has left open. A clean end stays as it is."""
    if not report.cause:
        return
    report.kind, report.was_starting = report.kind or _kind_of(report), bool(_SET_UP.search(report.traceback))
    if report.consequence not in _DECIDED:
        report.consequence = consequences.of_report(report, last_lines)
    _settle_symptom(report)


def classify_raised(raised: pb.Raised) -> None:
    if raised.consequence not in _DECIDED:
        raised.consequence = consequences.of_text(raised.cause)
    _settle_symptom(raised)


def symptom_of_kind(kind: "pb.FailureKind.ValueType") -> str:
    """The words of a machine's fault give sizes and ids, which differ each time."""
    return as_symptom(kinds.name_of(kind))


def as_symptom(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=_SYMPTOM_BYTES).hexdigest()


def _settle_symptom(report: pb.Exit | pb.Raised | pb.Failure) -> None:
    """A launcher that has added to an error has taken the symptom from the error alone."""
    if report.kind in kinds.OF_MACHINES:
        report.symptom = symptom_of_kind(report.kind)
    elif len(report.symptom) != 2 * _SYMPTOM_BYTES:
        report.symptom = _symptom_of(report.cause, report)


def _symptom_of(cause: str, report: pb.Exit | pb.Raised | pb.Failure) -> str:
    """Steps, addresses and other numbers differ each time that one fault strikes."""
    status = str(report.status) if report.kind == pb.KIND_EXIT and not isinstance(report, pb.Raised) else ""
    return as_symptom(_PARTICULARS.sub("", cause[: 10 * _SYMPTOM_CHARS])[:_SYMPTOM_CHARS] + status)


def _kind_of(report: pb.Exit | pb.Failure) -> "pb.FailureKind.ValueType":
    """For a report that names none. A wrapper's other statuses may come with the stack of a crash."""
    if report.status < 0:
        return pb.KIND_SIGNAL
    if report.traceback and report.status in (0, 1):
        return pb.KIND_EXCEPTION
    return pb.KIND_EXIT if report.status else pb.KIND_UNKNOWN
