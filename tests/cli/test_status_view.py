"""The live view of `tracker status` on a terminal."""

import re

from tracker.cli import status_view
from tracker_proto.v1 import tracker_pb2 as pb


def test_each_status_erases_all_of_the_one_before_and_the_last_stays_whole(monkeypatch):
    written = []
    monkeypatch.setattr(status_view.click, "echo", lambda text, nl: written.append(text))
    for name, value in {"COLUMNS": "40", "LINES": "10", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    workers = [{"rank": rank, "host": "gpu1", "state": "running"} for rank in range(20)]
    statuses = [pb.JobStatus(phase="running", workers=workers[:count]) for count in (1, 20)]
    status_view.show_live(statuses)

    first, second, last = (re.sub(r"\r|\x1b\[[?\d]*\w", "", text) for text in written)
    assert [text.count("\x1b[A") for text in written] == [0, first.count("\n"), second.count("\n")]
    assert second.count("\n") == 9 and max(map(len, (first + second).splitlines())) <= 40
    assert last == f"{status_view.as_text(statuses[-1])}\n"
