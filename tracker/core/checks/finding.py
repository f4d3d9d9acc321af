"""What a check has found."""

from dataclasses import dataclass

from tracker_proto.kinds import WarningKind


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
