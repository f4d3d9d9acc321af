"""The readers of a machine, on files of the test's own, and on a mock of NVML."""

import ctypes
import os
import random
import subprocess
import sys
import threading

import pytest

from support import nvml as mock
from support.lab import eventually
from support.network import need
from tracker.agent.machine import cgroups, changes, disks, gpu_watch, gpus, links, mounts
from tracker.agent.machine.forecast import Forecast
from tracker.agent.machine.gauge import Gauge, refresh
from tracker.agent.machine.memory import MemoryWatch
from tracker.agent.machine.processes import Rank
from tracker.vitals import describe_vitals
from tracker_proto.limits import MIB
from tracker_proto.v1.vitals_pb2 import Vitals

GIB = 1024 * MIB
GONE = 2**22 + 1  # No process of Linux's has this id.


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def rank(number, pid, held=0):
    return Rank(number, number, 0, pid, lambda: pid, held=held)


def first_warning(share_at, seconds, gap=1):
    """When, and with how many seconds left."""
    forecast = Forecast()
    lefts = ((now, forecast.seconds_left(share_at(now), 1, now)) for now in range(0, seconds, gap))
    return next(((now, left) for now, left in lefts if left is not None), None)


@pytest.mark.parametrize(("seconds", "notice"), [(30, 3), (600, 90), (6 * 3600, 3600), (72 * 3600, 24 * 3600)])
def test_a_noisy_leak_is_foreseen_with_its_time(seconds, notice):
    noise = random.Random(1)
    at, left = first_warning(
        lambda now: 0.2 + 0.8 * now / seconds + noise.uniform(0, 0.01), seconds, 1 + seconds // 9000
    )
    assert seconds - at >= notice
    assert left == pytest.approx(seconds - at, rel=0.5)


@pytest.mark.parametrize(
    "share_at",
    [
        pytest.param(lambda now: min(0.1 + now / 100, 0.82), id="a model loads"),
        pytest.param(lambda now: 0.1 if now < 50 else 0.9, id="one large allocation"),
        pytest.param(
            lambda now: 0.6 + 0.2 * min(now % 600, 30) / 30 * (now % 600 < 40), id="checkpoints replace others"
        ),
        pytest.param(lambda now: 0.88 + 0.03 * (now * 7 % 11) / 11, id="full but steady"),
    ],
)
def test_ordinary_growth_gives_no_warning(share_at):
    assert first_warning(share_at, 8000) is None


def test_only_changes_that_matter_are_told_and_less_matters_near_the_limit():
    def differ(told, now):
        return changes.differ(*(Vitals(memory_used=used * MIB, memory_limit=1000 * MIB) for used in (told, now)))

    assert [differ(500, 515), differ(500, 530), differ(970, 980)] == [False, True, True]
    assert changes.differ(Vitals(gpus=[{}]), Vitals(gpus=[{"fault": "Xid 79"}]))


VERSIONS = {
    1: (
        "4:memory:/pod/job\n0::/",
        "memory/",
        "memory.limit_in_bytes",
        2**63,
        "memory.oom_control",
        "total_rss total_shmem",
    ),
    2: ("0::/pod/job", "", "memory.max", "max", "memory.events", "anon shmem"),
}


@pytest.fixture(params=VERSIONS, ids=lambda version: f"cgroup v{version}")
def pod(request, tmp_path, monkeypatch):
    """The limit is on the parent of the job's cgroup, and cached files fill whatever is not in use."""
    own, root, limit, unlimited, events, names = VERSIONS[request.param]
    anonymous, shared = names.split()
    for name, path in (("_CGROUPS", tmp_path), ("_OWN_CGROUPS", tmp_path / "own"), ("_PROC", tmp_path)):
        monkeypatch.setattr(cgroups, name, path)
    meminfo = "MemTotal:       65536000 kB\nMemAvailable:   60000000 kB"
    write(tmp_path, {"own": own, "meminfo": meminfo, f"{root}pod/{limit}": GIB, f"{root}pod/job/{limit}": unlimited})

    def set_state(megabytes, kills):
        stat = f"file {GIB}\ncache {GIB}\n{anonymous} {(megabytes - 10) * MIB}\nanon_thp 7\n{shared} {10 * MIB}"
        write(tmp_path / root, {"pod/memory.stat": stat, f"pod/job/{events}": f"oom_kill_disable 0\noom_kill {kills}"})

    set_state(100, kills=5)
    return set_state


def test_memory_is_the_tightest_cgroups_without_its_cache(pod):
    assert cgroups.MemoryCgroup(cgroups.membership()).tightest() == (100 * MIB, GIB, True, False)


@pytest.mark.parametrize("pod", [2], indirect=True)
def test_the_limit_at_which_the_kernel_throttles_is_warned_of(pod, tmp_path):
    write(tmp_path, {"pod/memory.high": 500 * MIB, "pod/job/memory.high": "max"})
    pod(490, kills=5)
    (warning,) = MemoryWatch("gpu1", [rank(0, os.getpid())], earlier_kills=5).read(1)
    assert "490 MiB of 500 MiB is in use" in warning.text and "the kernel slows the ranks down" in warning.text


def test_a_helper_that_was_never_seen_is_taken_for_killed_only_at_once(pod):
    watch = MemoryWatch("gpu1", [own := rank(0, os.getpid())], earlier_kills=4)
    assert [watch.facts(own, now).has_lost_helper for now in (0, 4)] == [True, False]


def test_a_kill_is_a_ranks_own_only_if_one_of_its_processes_did_not_outlive_it(pod):
    ranks = [rank(0, os.getpid()), rank(1, os.getpid())]
    ranks[0].family, ranks[1].family = [os.getpid(), GONE], [os.getpid(), os.getppid()]
    watch = MemoryWatch("gpu1", ranks, earlier_kills=4)
    watch.count_kills(0)
    ranks[1].family = [os.getpid(), GONE]  # Its loader exits a little later.
    assert [watch.facts(one, 4).has_lost_helper for one in ranks] == [True, False]


def test_a_kill_explains_only_the_rank_that_did_not_outlive_it(pod):
    dead, alive = rank(0, GONE, 900 * MIB), rank(1, os.getpid(), 20 * MIB)
    watch = MemoryWatch("gpu1", [dead, alive], earlier_kills=5)
    assert not watch.facts(dead, 0).was_killed
    pod(1000, kills=5)
    watch.measure()
    assert "nearly full: 1,000 MiB of 1 GiB is in use; rank 0 holds 900 MiB" in next(watch.read(1)).text
    pod(100, kills=6)
    watch.count_kills(2)
    watch.measure()
    assert list(watch.read(2)) == []
    alive.pid = GONE
    assert [watch.facts(one, 3).was_killed for one in (dead, alive)] == [True, False]
    assert watch.facts(dead, 3).memory.used == 1000 * MIB


def test_growth_since_the_ranks_were_read_is_not_laid_to_other_processes(pod):
    """Or a quick leak would seem to have had less room than on other hosts, and count against its own."""
    watch = MemoryWatch("gpu1", [rank(0, os.getpid(), 76 * MIB)], earlier_kills=5)
    watch.note_ranks_read()
    pod(700, kills=5)
    watch.measure()
    list(watch.read(1))
    assert watch.tightest.room == 1000 * MIB
    assert not watch.has_outgrown_ranks
    pod(900, kills=5)
    watch.measure()
    assert watch.has_outgrown_ranks
    watch.note_ranks_read()
    assert not watch.has_outgrown_ranks


def test_a_dying_rank_stays_in_its_cgroup(monkeypatch):
    monkeypatch.setattr(cgroups, "membership", lambda pid: "4:memory:/")
    dying, moved = rank(0, GONE), rank(1, os.getpid())
    for one in (dying, moved):
        one.membership = "4:memory:/pod"
        one.read_cgroup()
    assert (dying.membership, moved.membership) == ("4:memory:/pod", "4:memory:/")


def test_a_rank_that_goes_on_without_its_killed_helper_is_warned_of(pod):
    (pool := rank(4, os.getpid())).largest = GONE
    watch = MemoryWatch("gpu1", [pool], earlier_kills=4)
    watch.count_kills(0)
    assert [[one.kind for one in watch.read(now)] for now in (1, 10)] == [[], ["oom_kill"]]


def test_without_a_cgroup_another_jobs_kill_is_not_ours(tmp_path, monkeypatch):
    for name in ("_CGROUPS", "_OWN_CGROUPS", "_PROC"):
        monkeypatch.setattr(cgroups, name, tmp_path)
    assert MemoryWatch("gpu1", [], None).tightest.memory is None
    for available, is_ours in ((900, False), (20, True)):
        write(tmp_path, {"meminfo": f"MemTotal: 1000 kB\nMemAvailable: {available} kB", "vmstat": "oom_kill 8"})
        assert MemoryWatch("gpu1", [dead := rank(0, GONE)], earlier_kills=7).facts(dead, 0).was_killed == is_ours


def test_a_reading_that_hangs_or_raises_costs_only_itself():
    release, calls = threading.Event(), []
    stuck, denied = Gauge(lambda: calls.append(1) or release.wait(), gap=1), Gauge(lambda: os.stat("/no/such/file"))
    assert [stuck.poll(now) for now in (0, 5, 50)] == [None] * 3
    refresh([stuck, denied, fine := Gauge(lambda: 7)])
    assert eventually(lambda: fine.latest) == 7
    assert (calls, stuck.unanswered_for(60), denied.latest) == ([1], 60, None)
    release.set()


def test_a_dead_mount_is_named_and_the_other_disks_are_still_read(tmp_path, monkeypatch):
    table = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:50 / /my\\040data rw shared:1 - nfs4 filer:/x rw\n"
    write(tmp_path, {"mountinfo": table + "3 1 8:2 / /boot rw - vfat /dev/sda2 rw"})
    release = threading.Event()

    def space_of(mount):
        return release.wait() if mount.kind == "nfs4" else mounts.Space(mount, GIB if mount.kind == "vfat" else 1, GIB)

    monkeypatch.setattr(mounts, "_TABLE", tmp_path / "mountinfo")
    monkeypatch.setattr(mounts, "space_of", space_of)
    watch = disks.DiskWatch("gpu1", ["python", "train.py", "--data=/my data/shards"])
    assert list(watch.read(0)) == []
    assert eventually(lambda: watch.written)[0].mount.point == "/"
    assert "the mount /my data (nfs4) on gpu1 has not answered for 25 s" in next(watch.read(25)).text
    assert watch.full_at_failure(25) is None  # /boot is full, but no job writes there.
    release.set()


def test_a_full_disk_that_the_command_names_is_warned_of_only_once_it_is_written(tmp_path, monkeypatch):
    data = tmp_path.resolve() / "data"
    table = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 8:2 / {data} rw - ext4 /dev/sda2 rw"
    write(tmp_path, {"mountinfo": table, "data/shard": ""})
    os.utime(data, (0, 1))
    monkeypatch.setattr(mounts, "_TABLE", tmp_path / "mountinfo")
    monkeypatch.setattr(mounts, "space_of", lambda mount: mounts.Space(mount, 1 if mount.point == "/" else GIB, GIB))
    watch = disks.DiskWatch("gpu1", ["python", "train.py", "--data", str(data)])

    def warned(times):
        subjects = set()
        for now in times:
            subjects |= {warning.subject for warning in watch.read(now)}
            for gauge in (watch._named, *(disk.gauge for disk in watch._disks.values())):
                gauge.wait(60)
        return subjects

    assert warned(range(0, 500, 100)) == set()
    (data / "checkpoint").touch()
    assert warned(range(500, 1000, 100)) == {str(data)}


def test_link_errors_count_from_the_generations_start(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "_CLASSES", tmp_path)
    downed, virtual = "infiniband/mlx5_0/ports/1/counters/link_downed", "net/veth1/carrier_down_count"
    write(tmp_path, {downed: 4, "infiniband/mlx5_0/device": "", virtual: 0, "net/eth0/device": ""})
    watch = links.LinkWatch("gpu1")
    assert read_afresh(watch, 0) == []
    write(tmp_path, {downed: 6, virtual: 9})
    assert [one.text.partition(" since")[0] for one in read_afresh(watch, 100)] == [
        "the link mlx5_0 on gpu1 has gone down 2 times"
    ]


def read_afresh(watch, now):
    watch._gauge.wait(60)
    list(watch.read(now))
    watch._gauge.wait(60)
    return list(watch.read(now))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Once the mock is loaded, pynvml finds it by its name. Without MOCK_NVML, it says that there is no driver."""
    need("cc")
    if os.path.exists("/dev/nvidiactl"):
        pytest.skip("this process may have loaded the real NVML")
    ctypes.CDLL(mock.library())
    monkeypatch.setenv("MOCK_NVML", str(tmp_path / "gpus"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpu_watch, "_FRESH_SECONDS", 0)
    monkeypatch.setattr("tracker.agent.machine.gauge._URGENT_SECONDS", 60)
    return mock.Gpus.make(tmp_path / "gpus", 3)


def watching(ranks, age=-60):
    watch = gpu_watch.GpuWatch("gpu1", ranks, 0, age)
    watch._gauge.wait(60)
    return watch


def test_nvml_counts_gpus_without_nvidia_smi(machine, monkeypatch):
    assert gpus.count_processes("gpu") == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-0abc")
    assert gpus.pci_addresses() == ["0000:2b:00.0", "0000:0b:00.0"]


@pytest.mark.parametrize(
    ("readings", "xid", "fault"),
    [
        ({}, None, ""),  # Its three ECC errors are from before.
        ({"ecc_errors": 5}, 48, "2 uncorrectable ECC errors, Xid 48"),
        ({}, 31, ""),
        ({}, 63, ""),
        ({"error": 15}, 79, "Xid 79, it has fallen off the bus"),
        ({"error": 4}, None, ""),  # No permission.
        ({"recovery": 1}, None, "it needs a reset"),
        ({"remapping_failed": 1}, None, "it has no spare memory rows left"),
    ],
)
def test_a_gpus_fault_is_what_has_come_in_this_generation(machine, readings, xid, fault):
    machine.hold(2)
    machine.log_xid(2, 74)
    watch = watching([own := rank(0, os.getpid())])
    assert read_afresh(watch, 100) == []
    machine.set(2, **readings)
    machine.log_xid(*((2, xid) if xid else (1, 79)))
    facts = watch.facts(own, None)
    assert (facts.number, facts.is_in_use, facts.fault) == (2, True, fault)
    assert [one.text for one in read_afresh(watch, 200)] == [
        f"GPU 2 on gpu1, used by rank 0, is faulty: {fault}"
    ] * bool(fault)


def test_an_earlier_fault_is_warned_of_but_explains_no_failure(machine):
    machine.hold(0)
    machine.set(0, remapping_failed=1)
    watch = watching([own := rank(0, os.getpid())])
    assert ([one.kind for one in read_afresh(watch, 100)], watch.facts(own, None).fault) == (["gpu_errors"], "")


def test_in_a_container_only_an_earlier_process_is_an_intruder_and_ranks_are_guessed(machine):
    machine.hold(1, 30 * GIB, pid=GONE)
    machine.set(0, reasons=0x20)  # Nobody uses it.
    machine.set(1, reasons=0x8)
    watch = watching([rank(0, os.getpid()), second := rank(1, os.getpid())])
    machine.hold(1, 40 * GIB, pid=GONE + 1)
    assert watch.facts(second, 1).intruders == {GONE: 30 * GIB}
    warnings = [one.text for now in (100, 200, 300) for one in read_afresh(watch, now)]
    assert set(warnings) == {
        "GPU 1 on gpu1, probably used by rank 1, is throttled (by its hardware, at 55 °C), and may keep the other "
        "ranks waiting"
    }


def test_a_ranks_process_stays_its_own_between_readings_and_counts_with_its_others(machine):
    failing, other = rank(0, os.getpid()), rank(1, GONE)
    other.family = [GONE, GONE + 1]
    for pid in (os.getpid(), *other.family):
        machine.hold(0, 10 * GIB, pid=pid)
    watch = watching([failing, other])
    read_afresh(watch, 100)
    other.family = [GONE]  # Its helper's parent has died.
    list(watch.read(100))
    facts = watch.facts(failing, None)
    assert (facts.intruders, facts.neighbours) == ({}, {1: 20 * GIB})


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        ([mock.TRAINS], "94% of full power,"),
        ([mock.WAITS_IN_NCCL], "19% of full power (probably waiting),"),
        ([mock.RUNS_TINY_KERNELS], "18% of full power (probably waiting),"),
        ([mock.TRAINS] * 3 + [mock.WAITS_IN_NCCL] * 5, "19% of full power (probably waiting),"),
        ([mock.WAITS_IN_NCCL] * 4 + [mock.TRAINS], "34% of full power,"),
        ([mock.WAITS_IN_NCCL | {"power": "not supported"}], "100% busy or waiting,"),
    ],
)
def test_a_gpus_figure_tells_work_from_waiting(machine, readings, words):
    machine.set(0, **readings[0])
    watch = watching([])
    for number, reading in enumerate(readings, 1):
        machine.set(0, **reading)
        refresh([watch._gauge])
        list(watch.read(number / 100))
    assert words in describe_vitals(Vitals(gpus=watch.vitals()))[1]


def test_a_gpu_that_begins_to_wait_is_told_although_it_is_as_busy():
    working, waiting = (Vitals(gpus=[{"utilization": 100, "power": watts, "power_limit": 700}]) for watts in (660, 131))
    assert changes.differ(working, waiting) and not changes.differ(working, working)


def test_ranks_are_counted_against_the_gpus_that_they_may_see(machine, monkeypatch):
    ranks = [rank(number, os.getpid()) for number in range(2)]
    assert watching(ranks).seating(ranks[1]) == (2, 3, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert watching(ranks).seating(ranks[1]).lacks_gpus


def test_a_wedged_driver_is_warned_of(machine):
    machine.wedge()
    watch = gpu_watch.GpuWatch("gpu1", [], 0, 0)
    assert [[one.kind for one in watch.read(now)] for now in (5, 31)] == [[], ["gpu_driver"]]
    machine.release()
    watch._gauge.wait(60)


def test_what_a_process_holds_and_writes(tmp_path):
    code = "kept, file = b'x' * 2**25, open('out', 'w'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, cwd=tmp_path) as process:
        process.stdout.readline()
        (one := rank(0, process.pid)).read_memory([process.pid, GONE])
        one.read_files()
        process.kill()
    one.read_memory([process.pid])  # The reading from before its death stays.
    assert 32 * MIB < one.held < 64 * MIB and 0 < one.open_files < one.open_files_limit
    assert (one.folder, one.paths[str(tmp_path / "out")]) == (str(tmp_path), True)
