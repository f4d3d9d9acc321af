"""What a check has found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    """`network` or `mismatch`, as the kind of its warning."""
    subject: str
    """It is equal whenever the same fault is found again, although ports and partners change."""
    text: str
    culprits: tuple[str, ...] = ()
    """The hosts that the check singles out."""
    avoidable_without: tuple[str, ...] = ()
    """The fault is gone if these hosts are. Empty if no such hosts are known."""
    fails_strict: bool = True
