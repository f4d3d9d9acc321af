"""The journal, which lets a job outlive its tracker."""

from tracker.extras import extra
from tracker.state.journal import Journal


def open_journal(state: str) -> Journal | None:
    """From the text of --state."""
    if not state:
        return None
    if "://" not in state:
        from tracker.state.sqlite import SqliteJournal

        return SqliteJournal(state)
    with extra("etcd", "--state etcd://…"):
        from tracker.state.etcd import EtcdJournal
    return EtcdJournal(state)
