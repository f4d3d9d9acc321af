"""A child's barrier with and without its shortcut, in turns within one job of 8.

python -m benchmarks.shortcut BARRIERS
"""

import json
import os
import statistics
import subprocess
import sys
import time

import worker

_TURNS = 7


def _time_barriers(barriers: int) -> None:
    seconds: dict[str, list[float]] = {"with": [], "without": []}
    with worker.bootstrap() as group:
        shortcuts = {"with": group._collectives._shortcut, "without": None}
        for name in [*shortcuts] * _TURNS:
            group._collectives._shortcut = shortcuts[name]
            group.barrier()
            started = time.perf_counter()
            for _ in range(barriers):
                group.barrier()
            seconds[name].append((time.perf_counter() - started) / barriers)
        if group.rank == 0:
            print(json.dumps({name: statistics.median(each) for name, each in seconds.items()}))


if __name__ == "__main__":
    if "TRACKER_SEAT" in os.environ:
        _time_barriers(int(sys.argv[1]))
    else:
        job = [sys.executable, "-m", "tracker", "run", "-n8", "-m", "benchmarks.shortcut", sys.argv[1]]
        print(subprocess.check_output(job, text=True).partition("] ")[2].strip())
