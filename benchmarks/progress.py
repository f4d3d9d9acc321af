"""Whether what the tracker says of a job's progress is true.

python -m benchmarks.progress straggler SLOWER WINDOW | healthy SECONDS WINDOW | breakdown
"""

import itertools
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks.faults import TRACKER, Process

_SCRIPTS = Path(__file__).with_name("scripts")
_STORM = Path(__file__).parents[1] / "examples/healing/storm.py"
_RANKS = 4
_HUNG_SECONDS = 5  # A stopped rank may finish its step once it is woken to be ended. The time between is no work.
_WINDOWS_WATCHED = 5


def straggler(slower: str, window: str) -> dict[str, float]:
    """After how many windows, from the first step, the slow rank is named with its line. Infinite if it never is."""
    job = _paced(window, f"--slower={slower}")
    job.until("step 1/")
    began = time.monotonic()
    threading.Timer(_WINDOWS_WATCHED * float(window), job.terminate).start()
    said = next((line for line in job.stdout if line.startswith("Straggler")), "")
    assert not said or re.search(rf"rank {_RANKS - 1} .* in load_batch", said), said
    return {"windows": (time.monotonic() - began) / float(window) if said else float("inf")}


def healthy(seconds: str, window: str) -> dict[str, float]:
    job = _paced(window, "--noisy", f"--seconds={seconds}")
    alarms = re.findall(r"^(?:Straggler|Slowdown|Stalled|Warning).*", job.communicate()[0], re.M)
    assert job.returncode == 0
    print(*alarms, sep="\n", file=sys.stderr)
    return {"alarms": len(alarms)}


def breakdown() -> dict[str, float]:
    """The report's seconds through the storm, and the script's own."""
    storm = runpy.run_path(str(_STORM))
    python, train = storm["TRAIN"]
    storm["storm"].__globals__["TRAIN"] = python, str(_SCRIPTS / "clocked.py"), train
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    with storm["Cluster"]() as cluster:
        storm["storm"](cluster)
    report = json.loads(subprocess.check_output([*TRACKER, "report", "--json"]))
    kept, repeated = _own_seconds(Path("clock").read_text())
    return {**report["breakdown"], "whole": report["seconds"], "own training": kept, "own repeated": repeated}


def _own_seconds(clock: str) -> tuple[float, float]:
    """The last time that each step was made counts as kept, and every earlier time as repeated."""
    made: list[tuple[str, float]] = []
    for _, own in itertools.groupby(map(str.split, clock.splitlines()), key=lambda note: note[0]):
        _, steps, times = zip(*own, strict=True)
        gaps = [float(end) - float(start) for start, end in itertools.pairwise(times)]
        usual = statistics.median([gap for gap in gaps if gap < _HUNG_SECONDS] or [0])
        made += zip(steps, [*(gap if gap < _HUNG_SECONDS else usual for gap in gaps), usual], strict=True)
    kept = sum(dict(made).values())
    return kept, sum(seconds for _, seconds in made) - kept


def _paced(window: str, *flags: str) -> Process:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    script = sys.executable, str(_SCRIPTS / "paced_torch.py"), *flags
    return Process(*TRACKER, "run", f"-n{_RANKS}", f"--slow-window={window}", *script)


if __name__ == "__main__":
    figures = {one.__name__: one for one in (straggler, healthy, breakdown)}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(figures), flush=True)
    os._exit(0)  # measure.py ends this process group.
