"""Turns the text of a report into the values that the core decides on: its kind, its consequence and its symptom.

The server has this done before `redact` touches the text. From then on, the text is only shown.
"""

import hashlib
import re
from collections.abc import Sequence

from tracker_proto import kinds
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences

_PARTICULARS = re.compile(r"0x[0-9a-f]+|\d+")
_SET_UP = re.compile(
    r'(?:distributed_c10d|jax/_src/distributed)\.py", line \d+, in (?:init_process_group|initialize)$', re.M
)
_SYMPTOM_CHARS = 200
# A symptom is journalled, and its text may hold a secret. A digest this short is shared by countless texts.
_SYMPTOM_BYTES = 2
_DECIDED = frozenset(pb.Consequence.values()) - {pb.CONSEQUENCE_UNKNOWN}


def classify(report: pb.Exit | pb.Failure, last_lines: Sequence[str]) -> None:
    """Fills in what the sender has left open. A clean end stays as it is."""
    if not report.cause:
        return
    report.kind, report.was_starting = report.kind or _kind_of(report), bool(_SET_UP.search(report.traceback))
    if report.consequence not in _DECIDED:
        report.consequence = consequences.of_report(report, last_lines)
    report.symptom = _symptom_of(report.cause, str(report.status) if report.kind == pb.KIND_EXIT else "")
    if report.kind in kinds.OF_MACHINES:
        report.symptom = symptom_of_kind(report.kind)


def classify_raised(raised: pb.Raised) -> None:
    if raised.consequence not in _DECIDED:
        raised.consequence = consequences.of_text(raised.cause)
    raised.symptom = symptom_of_kind(raised.kind) if raised.kind in kinds.OF_MACHINES else _symptom_of(raised.cause, "")


def symptom_of_kind(kind: "pb.FailureKind.ValueType") -> str:
    """The words of a machine's fault give sizes and ids, which differ each time."""
    return as_symptom(kinds.name_of(kind))


def as_symptom(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=_SYMPTOM_BYTES).hexdigest()


def _symptom_of(cause: str, status: str) -> str:
    """Steps, addresses and other numbers differ each time that one fault strikes."""
    return as_symptom(_PARTICULARS.sub("", cause[: 10 * _SYMPTOM_CHARS])[:_SYMPTOM_CHARS] + status)


def _kind_of(report: pb.Exit | pb.Failure) -> "pb.FailureKind.ValueType":
    """For a report that names none. A wrapper's other statuses may come with the stack of a crash."""
    if report.status < 0:
        return pb.KIND_SIGNAL
    if report.traceback and report.status in (0, 1):
        return pb.KIND_EXCEPTION
    return pb.KIND_EXIT if report.status else pb.KIND_UNKNOWN
