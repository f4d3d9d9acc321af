"""What each token lets its holder do and see."""

import enum
import hmac

from tracker_proto import kinds
from tracker_proto.v1 import tracker_pb2 as pb

_FOR_A_SEAT = frozenset({"Session", "Log", "Roster", "OpenXgboost", "Probe"})
_FOR_A_LAUNCHER = _FOR_A_SEAT | {"Prepare", "Decline"}
# A list of what a guest may see, so that a new field is withheld until somebody has thought about it.
_WITHOUT_TEXT = frozenset(
    {"rank", "host", "status", "kind", "restarting", "no_culprit", "is_planned", "joiners", "generation", "time"}
)
_OF_THE_CULPRIT = frozenset({"cause", "traceback", "last_lines"})


class Rights(enum.Enum):
    OWNER = "controls the job"
    GUEST = "only joins the job"
    SEAT = "only takes one rank's seat"
    READER = "only opens the page and the metrics"

    @property
    def limit(self) -> str:
        return f"the token {self.value}. Use TRACKER_TOKEN, the address file or the user's own token instead"

    def allows(self, method: str) -> bool:
        """Of the calls over gRPC."""
        return self is Rights.OWNER or method in {Rights.GUEST: _FOR_A_LAUNCHER, Rights.SEAT: _FOR_A_SEAT}.get(self, ())


def lesser_token(jobs_token: str, rights: Rights) -> str:
    """The same on every tracker that takes charge of the job. It tells nothing of the job's token."""
    return hmac.digest(jobs_token.encode(), rights.name.encode(), "sha256").hex()[:48]


def for_guest(failure: pb.Failure, own_ranks: range) -> pb.Failure:
    """Without what others have printed. A cause is often an exception's own words."""
    is_own = failure.rank in own_ranks and not (failure.no_culprit or failure.is_planned)
    shown = _WITHOUT_TEXT | _OF_THE_CULPRIT if is_own else _WITHOUT_TEXT
    told = pb.Failure(**{field.name: value for field, value in failure.ListFields() if field.name in shown})
    if failure.is_planned:
        told.cause = failure.cause
    elif not is_own:
        told.cause = (
            f"{kinds.name_of(failure.kind).replace('_', ' ') or 'a failure'}; the tracker's output has the rest"
        )
    return told
