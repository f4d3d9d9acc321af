"""What both journals promise. Their methods block, and may be called from any thread."""

from typing import Protocol

from tracker.core.context import Changes
from tracker.extras import extra
from tracker_proto.errors import TrackerError

FORMAT = 1


class JournalLost(TrackerError):
    """This tracker can no longer write the journal, so it must acknowledge nothing more."""


class Journal(Protocol):
    shared: bool
    """Whether other trackers may stand by for it."""
    how_to_reset: str

    def lead(self) -> dict[str, bytes] | None:
        """Tries once to become the only writer. Returns the records, or None if another tracker leads.

        Raises ValueError for a journal that is unfit, and leaves it untouched. Raises JournalLost if out of reach.
        """

    def check(self) -> None:
        """Raises JournalLost unless this tracker is still sure that it leads. Never blocks."""

    def commit(self, changes: Changes) -> None:
        """Stores all of the changes or none, where None erases a key. Raises JournalLost."""

    def close(self) -> None:
        """Gives up the lead."""


def open_journal(state: str) -> Journal | None:
    if not state:
        return None
    if "://" not in state:
        from tracker.state.sqlite import SqliteJournal

        return SqliteJournal(state)
    with extra("etcd", "--state etcd://…"):
        from tracker.state.etcd import EtcdJournal
    return EtcdJournal(state)
