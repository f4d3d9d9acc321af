"""A job whose result shows whether anything was lost or done twice while its tracker was replaced."""

import json

CODE = """
with bootstrap() as group:
    print("in", flush=True)
    group.store.set(f"rank of {os.environ['TRACKER_TASK_ID']}", str(group.rank))
    steps = 0
    while not group.broadcast(os.path.exists("go")):
        steps += 1
        group.store.add("steps", 1)
        for line in range(20): log_tracker(f"{steps}.{line}")
    if group.rank == 0: until("release")
    group.barrier("last")
    assert group.store.get("steps") == b"%d" % (steps * group.world_size)
    assert all(group.store.get(f"rank of {task}") == b"%d" % task for task in range(group.world_size))
    print("steps", steps)
"""


def check(workers, log_file):
    (steps,) = {int(one.ends().out.split()[-1]) for one in workers}
    records = [json.loads(line) for line in log_file.read_text().splitlines()]
    for rank in range(len(workers)):
        lines = [record["message"] for record in records if record["rank"] == rank]
        assert lines == [f"{step}.{line}" for step in range(1, steps + 1) for line in range(20)]
    return steps
