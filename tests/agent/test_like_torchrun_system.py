"""Awkward scripts under the real torchrun, and under us. docs/launching.md lists every difference that remains."""

import json
import sys

import pytest

from support import harmless
from support.lab import ROOT, TRACKER

pytest.importorskip("torch")
LAUNCHERS = [TRACKER, "run"], [sys.executable, "-m", "torch.distributed.run"]
DIFFERENCES = (ROOT / "docs/launching.md").read_text().partition("## What differs")[2].partition("\n## ")[0]


@pytest.mark.parametrize("name", harmless.SCRIPTS)
def test_a_script_prints_writes_exits_and_leaves_running_as_under_torchrun(lab, name):
    harmless.check(lab, name, with_torchrun=True)


def test_every_variable_that_differs_is_listed(lab):
    script = lab.plain("import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1] + os.environ['RANK'], 'w'))")
    flags = *harmless.TORCHRUN_FLAGS, "--nproc-per-node=2", "--role=trainer", "--max-restarts=2"
    for job in [lab.start(*launcher, *flags, script, number) for number, launcher in enumerate(LAUNCHERS)]:
        job.ends()
    for rank in "01":
        ours, theirs = (json.loads((lab.folder / f"{number}{rank}").read_text()) for number in "01")
        differing = {name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)}
        unlisted = {name for name in differing if not name.startswith("TRACKER_") and f"`{name}`" not in DIFFERENCES}
        assert not unlisted
        assert not {name for name in theirs.keys() - ours.keys() if name.startswith(("TORCHELASTIC", "ROLE", "GROUP"))}


def test_a_slow_save_on_sigterm_completes_under_both(lab):
    script = lab.plain("""
        import signal, sys, time
        def save(*_):
            with open(sys.argv[1], "w") as file: time.sleep(14); file.write("whole")
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        print("up")
        time.sleep(600)
        """)
    jobs = [lab.start(*launcher, *harmless.TORCHRUN_FLAGS, script, n) for n, launcher in enumerate(LAUNCHERS)]
    for job in jobs:
        job.expect("up$")
        job.popen.terminate()
    for number, job in enumerate(jobs):
        job.wait()
        assert (lab.folder / str(number)).read_text() == "whole"
