"""Completing the write that a killed tracker had journalled."""

import pytest

from tracker.logs.sinks import LogFile
from tracker_proto.v1.journal_pb2 import LogWrite


@pytest.mark.parametrize(
    ("found", "completed"),
    [
        ("old\n", "old\none\ntwo\n"),
        ("old\none\nt", "old\none\ntwo\n"),
        ("old\none\ntwo\nother\n", "old\none\ntwo\nother\n"),
        ("old\nother\none\ntwo\n", "old\nother\none\ntwo\n"),
        ("old\none\nother\n", "old\none\nother\ntwo\n"),
        ("", "one\ntwo\n"),
    ],
)
def test_each_line_is_there_once_and_no_other_jobs_is_lost(tmp_path, found, completed):
    (path := tmp_path / "log").write_text(found)
    file = LogFile(str(path), True, pytest.fail)
    file.redo(LogWrite(offset=4, data=b"one\ntwo\n"))
    file.close()
    assert path.read_text() == completed
