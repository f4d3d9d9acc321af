"""Real leaks, full disks and a small /dev/shm, each inside a cgroup or a filesystem of the test's own."""

import os
import re
import signal
import sys

import pytest

from support.confined import MIB, Cgroup, with_dead_mount, with_tmpfs
from support.lab import HOST, TRACKER, eventually

LEAKS = """
import os, time
is_leaky = os.environ["RANK"] == "1"
kept = [b"x" * (110 * 2**20 * is_leaky)]  # The last part alone is slow, so that many readings fall within it.
while True:
    kept.append(b"x" * (2**20 * is_leaky))
    time.sleep(0.12)
"""
WAITS = """
import os, time
print("up", os.getpid(), flush=True)
while not os.path.exists("go"): time.sleep(0.02)
"""
FILLS = """
import os, time
print("up", os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["WORLD_SIZE"], flush=True)
if os.environ.get("WRITES"):
    with open("disk/checkpoint", "wb") as file: file.write(bytes(2**21))
while not os.path.exists("go"): time.sleep(0.02)
"""


@pytest.fixture
def cgroup():
    made = []
    yield lambda megabytes: made.append(Cgroup(megabytes)) or made[-1]
    for one in made:
        one.close()


def first_failure(lab):
    return lab.json("report")["failures"][0]


def host(lab, number, code, *words, prefix=(), **variables):
    """A launcher's --advertise makes it a host of its own."""
    where = "--address-file", lab.address_file, "--advertise", f"127.0.0.{number}"
    command = sys.executable, lab.plain(code, f"train{number}.py"), *words
    return lab.tracker("run", *where, "--", *command, prefix=prefix, env={"TRACKER_TASK_ID": number, **variables})


def test_a_leak_is_warned_of_and_then_named(lab, cgroup):
    job = lab.tracker("run", "-n", 2, lab.plain(LEAKS), prefix=cgroup(250).prefix).ends(137)
    (warning,) = re.finditer(r"^Warning: .*", job.err, re.M)
    assert re.match(
        rf"Warning: memory on {HOST} will run out in about \d+ s .* of 250 MiB is in use; rank 1 holds", warning[0]
    )
    assert warning.start() < job.err.index(f"First failure: rank 1 on {HOST}: out of memory")
    failure = first_failure(lab)
    assert (failure["kind"], failure["counts_against_host"]) == ("out_of_memory", False)
    assert re.search(r"limit of 250 MiB\..* rank 1 held [12]\d\d MiB, rank 0 .*killed by SIGKILL", failure["cause"])
    assert [one["failures"] for one in lab.json("hosts")] == [0]


@pytest.mark.parametrize("flags", [(), ("--no-probe",)])
def test_one_large_allocation_behind_a_wrapper(lab, cgroup, flags):
    command = f"{sys.executable} -c 'b\"x\" * 2**29'; exit $?"
    lab.tracker("run", *flags, "--", "sh", "-c", command, prefix=cgroup(120).prefix).ends(137)
    assert re.match("out of memory: .*limit of 120 MiB.*exit status 137", first_failure(lab)["cause"])


def test_a_kill_beside_a_full_page_cache_and_another_jobs_leak_is_only_a_kill(lab, cgroup):
    shared = cgroup(120)
    writes = "with open('data', 'wb') as file:\n for _ in range(150): file.write(bytes(2**20))\n"
    job = lab.run_plain(1, writes + WAITS, prefix=shared.prefix)
    pid = int(job.expect(r"up (\d+)")[1])
    before = eventually(lambda: lab.status()["hosts"])[0]["memory_used"]
    lab.start(sys.executable, "-c", "b'x' * 2**29", prefix=shared.prefix).ends(-signal.SIGKILL)
    # The reading that shows this next process was taken after that kill.
    lab.start(sys.executable, "-c", "import time; kept = b'x' * 30 * 2**20; time.sleep(600)", prefix=shared.prefix)
    eventually(lambda: 25 * MIB < lab.status()["hosts"][0]["memory_used"] - before < 45 * MIB)
    os.kill(pid, signal.SIGKILL)
    job.ends(137)
    assert (first_failure(lab)["kind"], first_failure(lab)["cause"]) == ("signal", "killed by SIGKILL")


def test_a_data_loaders_leak(lab, cgroup):
    code = """
    import torch
    kept = []
    def leak(batch): kept.append(b"x" * 2**24)
    for _ in torch.utils.data.DataLoader(range(1000), num_workers=1, collate_fn=leak): pass
    """
    lab.run_plain(1, code, prefix=cgroup(450).prefix).ends(1)
    failure = first_failure(lab)
    assert failure["kind"] == "out_of_memory"
    # It says "probably" if the worker has lived and died between two readings.
    assert re.search("helper.* 450 MiB.*fewer or smaller data loader workers.*DataLoader worker", failure["cause"])


def test_a_host_with_less_memory_than_the_others_use_is_left_out(lab, cgroup):
    code = f"import time; time.sleep(1)\nkept = b'x' * 150 * 2**20{WAITS}"
    flags = "--min-workers", 1, "--max-restarts", 3, "--exclude-after", 1, "--preflight", "off"
    tracker = lab.serve(2, *flags)
    large = host(lab, 1, code, prefix=cgroup(400).prefix)
    small = host(
        lab,
        2,
        f"import os, time\nwhile not os.path.exists('start'): time.sleep(0.02)\n{code}",
        prefix=cgroup(120).prefix,
    )
    tracker.expect("up")
    lab.touch("start")
    tracker.expect("First failure: rank 1 on 127.0.0.2: out of memory")
    assert "Rejected (excluded)" in small.ends(1).err
    lab.touch()
    assert [tracker.wait(), large.wait()] == [0, 0]


def test_a_container_that_dies_whole_has_left_its_last_reading(lab, cgroup):
    """In the tracker's verdict; or, where the tracker has died with it, in the record."""
    grows = """
    import re, time
    def used(): return int(re.search(r"^(?:total_rss|anon) (\\d+)", open("FOLDER/memory.stat").read(), re.M)[1])
    kept = []
    while used() < 0.92 * 150 * 2**20: kept.append(b"x" * 2**20)
    time.sleep(600)
    """
    joiner, hoster = cgroup(150), cgroup(150)
    tracker = lab.serve(1, "--resume-timeout", 0.5, "--job", "joined")
    host(lab, 2, grows.replace("FOLDER", str(joiner.folder)), prefix=joiner.prefix)
    script = lab.plain(grows.replace("FOLDER", str(hoster.folder)))
    lab.tracker("run", "--job", "hosted", script, prefix=hoster.prefix)
    eventually(lambda: any(one["memory_used"] > 135 * MIB for one in lab.status()["hosts"]))
    joiner.kill()
    assert re.search(
        r"silence: .* probably ran out of memory.*\n  Its machine's last reading:\n    memory 1\d\d MiB of 150 MiB",
        tracker.ends(1).err,
    )
    records = lab.folder / "home/.local/state/cluster-tracker"
    full = re.compile(r'"text": "memory 1(3[6-9]|4\d) MiB')
    eventually(lambda: any(full.search(path.read_text()) for path in records.glob("*.jsonl")))
    eventually(hoster.kill)
    assert re.search(
        f"{HOST} probably ran out of memory. Its last reading, at .* of 150 MiB",
        lab.tracker("report", "hosted").ends().out,
    )


def test_torch_save_onto_a_full_disk(lab):
    code = "import torch; torch.save(torch.ones(2**20), 'disk/model.pt')"
    job = lab.run_plain(1, code, prefix=with_tmpfs(lab.folder / "disk", "size=1m")).ends(1)
    failure = first_failure(lab)
    assert failure["kind"] == "disk_full"
    assert re.match(
        rf"disk full: (probably )?{lab.folder}/disk \(tmpfs\), where 1 MiB of 1 MiB.*unexpected pos", failure["cause"]
    )
    assert f"First failure: rank 0 on {HOST}: disk full" in job.err


def test_a_tool_that_a_script_runs_onto_a_full_disk(lab):
    code = "import subprocess; subprocess.run('dd if=/dev/zero of=disk/x bs=1M count=2'.split(), check=True)"
    lab.run_plain(1, code, prefix=with_tmpfs(lab.folder / "disk", "size=1m"), env={"LC_ALL": "C"}).ends(1)
    assert re.match(r"disk full: .*CalledProcessError.*it last printed: dd: ", first_failure(lab)["cause"])


def test_a_disk_without_inodes_and_a_rank_that_has_joined(lab):
    code = "with bootstrap():\n    for name in range(100): open(f'disk/{name}', 'w').close()"
    lab.run(1, code, prefix=with_tmpfs(lab.folder / "disk", "size=1m,nr_inodes=8")).ends(1)
    assert re.match(
        rf"disk full: {lab.folder}/disk .* no inodes left.*OSError: \[Errno 28\]", first_failure(lab)["cause"]
    )


def test_a_full_disk_that_was_handled_explains_no_later_error(lab):
    code = """
    import traceback
    try: open("disk/cache", "wb").write(bytes(2**21))
    except OSError: traceback.print_exc()
    {}["loss"]
    """
    lab.run_plain(1, code, prefix=with_tmpfs(lab.folder / "disk", "size=1m")).ends(1)
    assert (first_failure(lab)["kind"], first_failure(lab)["cause"]) == ("exception", "KeyError: 'loss'")


def test_a_disk_that_fills_steadily_is_warned_of_first(lab):
    code = """
    import time
    with open("disk/log", "wb", 0) as file:
        file.write(bytes(9 * 2**20))  # The last part alone is slow, so that many readings fall within it.
        while file.write(bytes(2**16)): time.sleep(0.1)
    """
    job = lab.run_plain(1, code, prefix=with_tmpfs(lab.folder / "disk", "size=16m")).ends(1)
    warning = rf"^Warning: the disk {lab.folder}/disk on {HOST} will be full in about \d+ s"
    assert re.search(rf"{warning}(?s:.*)^First failure: .*: disk full: {lab.folder}/disk", job.err, re.M)
    assert job.err.count("Warning:") == 1


def test_a_full_disk_costs_a_host_only_if_it_is_its_own(lab):
    flags = "--min-workers", 1, "--max-restarts", 2, "--preflight", "off"
    small = with_tmpfs(lab.folder / "disk", "size=1m")
    tracker = lab.serve(2, *flags)
    launch = f"{TRACKER} run --address-file {lab.address_file} --advertise 127.0.0.$n {lab.plain(FILLS)}"
    both = f"n=2; TRACKER_TASK_ID=2 {launch} & n=1; TRACKER_TASK_ID=1 WRITES=1 {launch}; wait"
    lab.start("sh", "-c", both, prefix=small)
    assert tracker.ends(1).err.count("First failure: rank 0 on 127.0.0.1: disk full") == 3
    assert "excluding" not in tracker.err and "does not count against 127.0.0.1" in tracker.err

    lab.address_file.unlink()
    tracker = lab.serve(2, *flags)
    bad, _ = host(lab, 1, FILLS, prefix=small, WRITES=1), host(lab, 2, FILLS)
    assert "because it was blamed for 2 failures" in bad.ends(1).err
    lab.touch()
    tracker.ends()
    assert [(one["host"], one["jobs"], one["kinds"]) for one in lab.json("hosts")] == [
        ("127.0.0.1", 2, {"disk_full": 2}),
        ("127.0.0.2", 2, {}),
    ]


def test_a_dead_mount_delays_neither_the_job_nor_its_verdict(lab):
    job = lab.tracker(
        "run",
        lab.plain("import time; time.sleep(1); raise OSError(28, 'No space left on device')"),
        "--data=dead/shards",
        prefix=with_dead_mount(lab.folder / "dead"),
    )
    assert "disk full: which one is not known" in job.ends(1).err


def test_a_small_dev_shm_under_a_data_loader(lab):
    code = """
    import torch
    for _ in torch.utils.data.DataLoader([torch.ones(2**20)] * 16, batch_size=4, num_workers=1): pass
    """
    job = lab.run_plain(1, code, prefix=with_tmpfs("/dev/shm", "size=8m")).ends(1)
    assert re.search(
        "^First failure: rank 0 on .*: /dev/shm is (probably )?full: its size is 8 MiB.*--shm-size", job.err, re.M
    )
    assert first_failure(lab)["kind"] == "shared_memory_full"
