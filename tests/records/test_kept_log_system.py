"""A home that is full or hangs costs only the kept log."""

from support.confined import with_dead_mount, with_tmpfs


def test_a_home_that_hangs(lab):
    prefix, home = with_dead_mount(lab.folder / "dead"), {"HOME": lab.folder / "dead", "PYTHONNOUSERSITE": 1}
    assert lab.tracker("run", "echo", "fine", prefix=prefix, env=home).ends().messages == [(0, "fine")]


def test_a_home_that_fills(lab):
    prefix, home = with_tmpfs(lab.folder / "small", "size=64k"), {"HOME": lab.folder / "small"}
    job = lab.tracker("run", "--log-file", "log", "seq", 50_000, prefix=prefix, env=home).ends()
    assert len(job.messages) == (lab.folder / "log").read_text().count("\n") == 50_000
    assert job.err.count("cannot keep the job's log") == 1
