"""What both journals promise. Their methods block, and may be called from any thread."""

from collections.abc import Mapping
from typing import Protocol

from tracker_proto.errors import TrackerError

FORMAT = 2
Writes = dict[str, bytes | None]


def writes_between(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> Writes:
    return {key: after.get(key) for key in {*before, *after} if before.get(key) != after.get(key)}


class JournalLost(TrackerError):
    """This tracker can no longer write the journal, so it must acknowledge nothing more."""


class Journal(Protocol):
    shared: bool
    """Whether other trackers may stand by for it."""
    name: str
    """For messages. It holds no password."""
    how_to_reset: str

    def lead(self) -> dict[str, bytes] | None:
        """Tries once to become the only writer. Returns the records, or None if another tracker leads.

        The records are in today's format. The journal itself is upgraded with the first commit, so one that turns out
        to be another job's can still be resumed by its own release.

        Raises ValueError for a journal that is unfit, and leaves it untouched. Raises JournalLost if out of reach.
        """

    def announce(self, text: str) -> None:
        """Tells those that stand by, for as long as this tracker leads. Raises JournalLost."""

    def leader(self) -> str | None:
        """What the leader has announced, or None if there is none. Raises JournalLost."""

    def check(self) -> None:
        """Raises JournalLost unless this tracker is still sure that it leads. Never blocks."""

    def commit(self, changes: Writes) -> None:
        """Stores all of the changes or none, where None erases a key. Raises JournalLost."""

    def close(self) -> None:
        """Gives up the lead."""
