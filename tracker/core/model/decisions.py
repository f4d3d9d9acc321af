"""What the policy can decide, and why."""

import enum
from dataclasses import dataclass


class Action(enum.Enum):
    KEEP = enum.auto()
    FORM_AGAIN = enum.auto()
    EXCLUDE = enum.auto()
    """And form again, if the host has ranks."""
    READMIT = enum.auto()
    GIVE_UP = enum.auto()
    REFUSE = enum.auto()


class Reason(enum.Enum):
    """With the words that the user sees."""

    FAILED = ""
    NO_RESTARTS_LEFT = "no restart is left"
    BAD_HOST = "it {detail}"
    IRREPLACEABLE = "{host} {detail}, but stays: no spare or --min-workers allows for its loss"
    TOO_MANY_OUT = "{host} {detail}, but stays: as many hosts are left out as remain"
    NOT_HOSTS = "nothing shows that another host would fare better, so this does not count against {host}"
    FOLLOWS = "the failure has followed its rank to {host}, so it is the program's, and no host is left out for it"
    SHARED = "other hosts failed in the same way, so it is the program's fault, and no host is left out for it"
    REPEATS = "the same failure has come {detail}, with no step gained; --max-repeats ends such a loop"
    SAME_STEP = "the same failure has come {detail}, so it is the program's; --max-repeats ends such a loop"
    TOO_MANY_REPEATS = "--max-repeats allows no more"
    GROWTH = "to take in {detail}"
    ASKED = "by {detail}"
    FINISHING = "some ranks have already finished"
    NOT_RUNNING = "no group is running at the moment"
    BUSY = "the group is already ending"
    DEAF = "unmodified XGBoost workers cannot be told to form again"
    TOO_FEW = "the job needs {detail}, and too few would be left without {host}; start a spare first"
    UNKNOWN_HOST = "there is no such host; give one of {host}"
    NOT_EXCLUDED = "{host} is not left out"


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: Reason
    host: str = ""
    detail: str = ""
    pause: float = 0
    """Before the next group may form."""

    @property
    def why(self) -> str:
        return self.reason.value.format(host=self.host, detail=self.detail)
