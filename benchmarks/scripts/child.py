"""A crowd's member that is started afresh, and waits at the crowd's gates as a forked one does.

Without a contender it is a launcher's child, and runs on any release.
"""

import importlib
import json
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

work, amount, reports, join_gate, work_gate, last_gate, *contender = sys.argv[1:]
task = runpy.run_path(str(Path(__file__).parents[1] / "work.py"))[work]
library = importlib.import_module(contender[0] if contender else "worker")


def join() -> SimpleNamespace:
    if contender:
        return library.Member(*map(int, contender[1:]))
    group = library.bootstrap()
    return SimpleNamespace(rank=group.rank, roster=group.peers, barrier=group.barrier, log=library.log_tracker)


with open(reports, "w", buffering=1) as to, open(join_gate) as joins, open(work_gate) as works:
    print(json.dumps("ready"), file=to)
    joins.read()
    member = join()
    print(json.dumps((member.rank, len(member.roster), time.monotonic())), file=to)
    works.read()
    print(json.dumps(task(member, int(amount))), file=to)
Path(last_gate).read_text()
