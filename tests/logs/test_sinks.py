"""Completing the write that a killed tracker had journalled."""

import pytest

from tracker.logs import sinks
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


@pytest.mark.parametrize("frozen", ["before it looks at the file", "as it writes"])
def test_a_leader_that_wakes_after_a_takeover_repeats_nothing(tmp_path, monkeypatch, frozen):
    (path := tmp_path / "log").write_text("old\n")
    leader, standby = (LogFile(str(path), True, pytest.fail) for _ in range(2))
    plan, write = LogWrite(offset=4, data=b"one\n"), sinks.write_bytes

    def take_over():
        monkeypatch.undo()
        standby.redo(plan)
        standby.append(b"two\n")

    if frozen == "as it writes":
        monkeypatch.setattr(sinks, "write_bytes", lambda *arguments: (take_over(), write(*arguments)))
    else:
        take_over()
    leader.write(plan, has_standbys=True)
    leader.append(b"three\n")
    leader.close()
    standby.close()
    assert path.read_text() == "old\none\ntwo\nthree\n"
