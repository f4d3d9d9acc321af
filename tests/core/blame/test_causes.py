"""Healing by the kind of a failure, and what launchers' vitals add to a verdict."""

import pytest

from support.transcript import Stage
from tracker.cli import status_view
from tracker.core import queries
from tracker.core.blame import causes
from tracker.core.model import events
from tracker.status_json import as_json
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb

GIB = 1024**3
USUAL = {
    "memory_used": 40 * GIB,
    "memory_limit": 64 * GIB,
    "memory_held": 38 * GIB,
    "memory_room": 62 * GIB,
    "shared_memory": {"mount": "/dev/shm", "size": 32 * GIB},
    "local_disks": [1],
}


class Cluster:
    """Launchers of one rank each. Those that are not left out come back after each failure."""

    def __init__(self, hosts="abc", **rules):
        self.stage, self.hosts, self.said, self.round = Stage(), hosts, [], 0
        rules = {"world_size": len(hosts), "min_workers": 1, "max_restarts": 20, "last_call": 0.1} | rules
        self.stage.perform(["rules", *(f"{key}={value}" for key, value in rules.items())])
        self.form()

    @property
    def status(self):
        return queries.summary(self.stage.job)

    @property
    def excluded(self):
        return sorted(self.status.excluded)

    def form(self):
        self.round += 1
        for host in self.hosts:
            self.stage.perform([f"{host}{self.round}", "joins", "role=LAUNCHER", f"machine={host}", f"task_id={host}"])
        self.stage.perform(["wait", "40"])

    def tell(self, host, **message):
        self.said += self.stage.handle(events.Received(f"{host}{self.round}", pb.Up(**message)))

    def fail(self, hosts, kind, others=USUAL, step=None, **evidence):
        for host in self.hosts:
            steps = step and {"source": "LINES", "latest": {"step": step, "position": step}, "stride": 1}
            self.tell(host, seen={"vitals": others, "steps": steps})
        for host in hosts:
            causes.classify(
                report := pb.Exit(cause=f"on {host}", status=-6, kind=f"KIND_{kind}", evidence=evidence), []
            )
            self.tell(host, exit=report)
        self.said += self.stage.perform(["wait", "1"])
        failure = self.status.failure
        self.form()
        return failure


@pytest.mark.parametrize("step", [None, 10])
@pytest.mark.parametrize(
    ("kind", "evidence", "others", "is_hosts"),
    [
        ("OUT_OF_MEMORY", {"memory_room": 62 * GIB}, {}, False),
        ("OUT_OF_MEMORY", {"memory_room": 62 * GIB}, {"memory_held": 61 * GIB}, False),  # All leak alike.
        ("OUT_OF_MEMORY", {"memory_room": 50 * GIB}, {}, False),  # It is smaller, but nobody has held that much.
        ("OUT_OF_MEMORY", {"memory_room": 30 * GIB}, {}, True),
        ("OUT_OF_MEMORY", {}, {}, False),
        ("SHARED_MEMORY_FULL", {"shared_memory_size": 32 * GIB}, {}, False),
        ("SHARED_MEMORY_FULL", {"shared_memory_size": GIB}, {}, True),
        ("SHARED_MEMORY_FULL", {"shared_memory_size": GIB}, {"shared_memory": None}, False),
        ("DISK_FULL", {}, {}, False),
        ("DISK_FULL", {"local_disk": 1}, {}, False),
        ("DISK_FULL", {"local_disk": 2}, {}, True),
        ("GPU_OUT_OF_MEMORY", {}, {}, False),
        ("GPU_OUT_OF_MEMORY", {"has_intruder": True}, {}, True),
    ],
)
def test_a_shortage_counts_only_against_a_host_that_lacks_what_the_others_have(kind, evidence, others, is_hosts, step):
    cluster = Cluster()
    failures = [cluster.fail("b", kind, USUAL | others, step, **evidence) for _ in range(2)]
    assert [failure.counts_against_host for failure in failures] == [is_hosts] * 2
    assert cluster.excluded == ["b"] * is_hosts
    assert failures[1].is_program_bug == bool(step and "OUT_OF_MEMORY" in kind and not is_hosts)


def test_own_disks_that_fill_together_are_no_hosts_fault():
    cluster = Cluster(exclude_after=1)
    assert not cluster.fail("ab", "DISK_FULL", local_disk=2).counts_against_host
    assert cluster.excluded == []


def test_a_gpu_fault_excludes_at_once_and_no_later_abort_lets_the_host_back_in():
    cluster = Cluster("abcd", exclude_after=5)
    assert cluster.fail("b", "GPU_FAULT", step=7, is_hardwares=True).counts_against_host
    assert "excluded b: it has a faulty GPU" in cluster.said
    cluster.stage.perform(["restart"])
    cluster.fail("c", "SIGNAL")  # It has b's rank now.
    assert cluster.excluded == ["b"]
    assert not cluster.fail("c", "GPU_FAULT", step=7, is_hardwares=True).is_program_bug
    assert cluster.excluded == ["b", "c"]
    cluster.fail("d", "GPU_FAULT", step=7, is_hardwares=True)
    assert cluster.excluded == ["b", "c"]
    assert "d has a faulty GPU, but stays: as many hosts are left out as remain" in cluster.said[-1]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"exclude_after": 0}, "(restart 1 of 20)"),
        ({"min_workers": 3}, "no spare or --min-workers allows for its loss"),
    ],
)
def test_a_gpu_fault_obeys_the_limits_on_exclusion(rules, words):
    cluster = Cluster(**rules)
    assert cluster.fail("b", "GPU_FAULT").counts_against_host
    assert cluster.excluded == [] and cluster.said[-1].endswith(words)


@pytest.mark.parametrize("is_hardwares", [False, True])
def test_gpus_that_are_only_busy_on_several_hosts_at_once_are_the_programs(is_hardwares):
    cluster = Cluster()
    cluster.fail("ab", "GPU_FAULT", is_hardwares=is_hardwares)
    assert cluster.excluded == ["a"] * is_hardwares


def test_a_failure_that_follows_its_rank_clears_the_first_host():
    cluster = Cluster()
    cluster.fail("b", "SIGNAL"), cluster.fail("b", "SIGNAL")
    followed = cluster.fail("c", "SIGNAL")
    assert (followed.counts_against_host, followed.cleared_host, cluster.excluded) == (False, "b", [])


@pytest.mark.parametrize(("used", "is_guessed"), [(63, True), (40, False)])
def test_a_silent_machine_has_left_its_last_reading(used, is_guessed):
    cluster = Cluster(max_restarts=0)
    cluster.tell("b", seen={"vitals": USUAL | {"memory_used": used * GIB, "gpus": [{"index": 3, "temperature": 88}]}})
    said = "\n".join(cluster.stage.perform(["b1", "drops"]) + cluster.stage.perform(["wait", "5"]))
    assert f"last reading:\n    memory {used} GiB of 64 GiB, /dev/shm 0 B of 32 GiB\n    GPU 3: 88 °C" in said
    assert (cluster.status.failure.kind, "probably ran out of memory" in said) == (pb.KIND_SILENCE, is_guessed)


def test_the_launchers_report_explains_what_its_child_has_reported_first():
    cluster = Cluster(max_restarts=0)
    cluster.tell("b", exit={"cause": "OSError", "kind": "KIND_EXCEPTION", "reported_by_child": True})
    cluster.tell("b", exit={"cause": "disk full: OSError", "kind": "KIND_DISK_FULL"})
    cluster.stage.perform(["wait", "1"])
    assert as_json(cluster.status)["failure"]["kind"] == "disk_full"


def test_launchers_of_one_host_show_as_one_and_a_large_job_lists_the_worst(monkeypatch):
    stage = Stage()
    stage.perform(["rules", "world_size=8"])
    for number in range(8):
        stage.perform([str(number), "joins", "role=LAUNCHER", f"machine=n{min(number, 6)}"])
    for number in range(8):
        gpu = {"index": number, "uuid": f"GPU-{number}", "ranks": [number], "fault": "Xid 79\x1b[2J" * (number == 0)}
        vitals = {"memory_used": number, "memory_limit": 10, "gpus": [gpu]}
        stage.handle(events.Received(str(number), pb.Up(seen={"vitals": vitals})))
    last = as_json(queries.summary(stage.job))["hosts"][-1]
    assert (last["host"], last["memory_used"], [gpu["ranks"] for gpu in last["gpus"]]) == ("n6", 7, [[6], [7]])
    text = status_view.as_text(queries.summary(stage.job))
    assert "On n0: memory 0 B of 10 B\n  GPU 0 (rank 0): Xid 79\\x1b" in text and "On n1" not in text
    monkeypatch.setattr(limits, "LISTED_HOSTS", 3)
    assert [one.host for one in queries.summary(stage.job).hosts] == ["n0", "n5", "n6"]


@pytest.mark.parametrize(
    ("hosts", "joined", "short"),
    [("aaaaaabb", "aaabb", {"a": 3}), ("ab", "aaabb", {"a": 1, "b": 2}), ("ab", "aaaaab", {})],
)
def test_a_host_is_short_of_its_own_share_as_far_as_that_is_known(hosts, joined, short):
    stage = Stage()
    stage.perform(["rules", "world_size=8", f"hosts={','.join(hosts)}"])
    for number, host in enumerate(joined):
        stage.perform([str(number), "joins", f"machine={host}"])
    assert queries.summary(stage.job).progress.short == short


def test_a_group_that_has_formed_with_its_minimum_says_how_many_it_lacks():
    stage = Stage()
    stage.perform(["rules", "world_size=8", "min_workers=5"])
    for number in range(5):
        stage.perform([str(number), "joins"])
    stage.perform(["wait", "11"])
    assert status_view.as_text(queries.summary(stage.job)).startswith("The job is running, but with only 5 of its 8 w")


def test_vitals_have_a_limit_and_no_warning_follows_the_end():
    cluster = Cluster()
    cluster.tell("a", seen={"vitals": {"disks": [{"mount": "x" * limits.VITALS_BYTES}]}})
    cluster.stage.perform(["stop"])
    cluster.tell("a", seen={"warnings": [{"kind": "memory", "text": "late"}]})
    assert cluster.said == ["out of order: a machine's vitals may take 131,072 bytes"]


@pytest.mark.parametrize("kind", ["SIGNAL", "HANG"])
def test_a_crash_or_a_hang_and_an_unrelated_exception_leave_no_host_out(kind):
    cluster = Cluster()
    cluster.fail("b", kind)
    causes.classify(report := pb.Exit(cause="JSONDecodeError: Expecting value", status=1, kind="KIND_EXCEPTION"), [])
    cluster.tell("b", exit=report)
    cluster.stage.perform(["wait", "10"])
    assert (cluster.status.restarts, cluster.excluded) == (2, [])
