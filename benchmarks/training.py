"""What the checks of a job's training cost.

python -m benchmarks.training step SECONDS OBJECTS | review RANKS
"""

import gc
import json
import sys
import time
from pathlib import Path

from benchmarks.probe import figures_of
from tracker.core import recovery
from tracker.core.model import events, notices
from tracker.core.model.rules import Rules
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training

_SEATS = 8


def step(seconds: str, objects: str) -> dict[str, float]:
    script = str(Path(__file__).with_name("scripts") / "hooked_torch.py")
    share, pause, one_step = figures_of(script, seconds, objects)
    return {"share": share, "pause": pause, "step": one_step}


def reviewer(ranks: int):
    """Forms a job in which every rank has four faults. Returns a function that judges it, and gives the warnings."""
    job = recovery.restore(Rules(ranks, ranks, preflight="off"), None, 0)
    facts = {
        "steps": 100,
        "is_on_cpu": True,
        "world_size": ranks,
        "replicas": [{"model": "Net", "ranks": ranks, "weights": 1000, "steps": 100}],
        "orders": [{"passes": 3}],
        "data": {"digests": range(8), "batch_elements": 8, "input_elements": 8, "group": "0/0", "ranks": ranks},
        "loader": {"share": 0.5},
    }
    told = pb.Up(seen={"trainings": [Training(seat=seat, **facts) for seat in range(_SEATS)]})
    for first in range(0, ranks, _SEATS):
        join = pb.Join(incarnation=str(first), role=pb.Join.LAUNCHER, seats=_SEATS, rank=first)
        job.handle(events.Joined(join, "127.0.0.1"), 0)

    def judge() -> list[pb.Warning]:
        for first in range(0, ranks, _SEATS):
            job.handle(events.Received(str(first), told), 1)
        job.group.review.conclude()
        return [one.warning for one in job.handle(events.Tick(), 1).notices if isinstance(one, notices.Warned)]

    return judge


def review(ranks: str) -> dict[str, float]:
    judge = reviewer(int(ranks))
    gc.freeze()
    gc.set_threshold(50_000)  # As `tracker serve` does.
    started = time.process_time()
    assert len(judge()) == 4
    return {"seconds": time.process_time() - started}


if __name__ == "__main__":
    print(json.dumps({one.__name__: one for one in (step, review)}[sys.argv[1]](*sys.argv[2:])), flush=True)
