"""A launcher's child in a crowd. It runs on any release, and waits at the crowd's gates as a forked member does."""

import json
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from worker import bootstrap, log_tracker

work, amount, reports, join_gate, work_gate, last_gate = sys.argv[1:]
task = runpy.run_path(str(Path(__file__).parents[1] / "work.py"))[work]
with open(reports, "w", buffering=1) as to, open(join_gate) as joins, open(work_gate) as works:
    print(json.dumps("ready"), file=to)
    joins.read()
    group = bootstrap()
    print(json.dumps((group.rank, len(group.peers), time.monotonic())), file=to)
    works.read()
    member = SimpleNamespace(rank=group.rank, barrier=group.barrier, log=log_tracker)
    print(json.dumps(task(member, int(amount))), file=to)
Path(last_gate).read_text()
