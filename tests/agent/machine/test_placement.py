"""Host files, GPUs, NUMA nodes and quotas."""

import os

import pytest

from tracker.agent.children import environment
from tracker.agent.machine import cgroups, gpus, numa
from worker._common import hostfile, machine


@pytest.mark.parametrize(
    "text",
    [
        "gpu2 slots=2\ngpu1 slots=3\n",
        "\ufeff# the cluster\r\n\r\n gpu2\tSlots = 2  max_slots=8 # spare\r\ngpu1 slots=3",
        "gpu2\ngpu2\ngpu1\nGPU1\ngpu1\n",
        "gpu2\ngpu1\ngpu2\ngpu1\ngpu1\n",
        "gpu2 2 gpu1 3",
        "gpu2,2\ngpu1;3\n",
        "me@gpu2 slots=2\rgpu[1] slots=3\r",
    ],
)
def test_host_files_as_people_and_schedulers_write_them(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert [host[:2] for host in hostfile.read(str(tmp_path / "hosts"))] == [("gpu2", 2), ("gpu1", 3)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\nb:4", "line 2: in 'b:4' the number could be a port"),
        ("a slots=0", "above 0"),
        ("a slots=two", "above 0"),
        ("a gpus=2", "'gpus=2' is not understood"),
        ("# none", "lists no host"),
    ],
)
def test_a_host_file_that_is_unclear_names_its_line(text, words):
    with pytest.raises(ValueError, match=words):
        hostfile.parse(text)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\nfor n in 0 1 2; do echo $n, GPU-${n}abc, 00000000:${n}B:00.0; done\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("visible", "count"),
    [(None, 3), ("2, 0", 2), ("GPU-1abc", 1), ("0,-1,2", 1), ("0,1,\r", 2), ("0,1,2,3,4,5,6,7", 3)],
)
def test_the_variables_count_before_the_driver(driver, monkeypatch, visible, count):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.count_processes("gpu") == gpus.count_processes("auto") == len(gpus.pci_addresses()) == count


def test_a_gpu_that_is_on_no_pci_bus_counts_too(driver, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-0abc, [N/A]'; echo '1, GPU-1abc, 00000000:1B:00.0'\n")
    assert (gpus.count_processes("gpu"), gpus.pci_addresses()) == (2, ["", "0000:1b:00.0"])


def test_with_no_gpu_visible_auto_counts_cpus(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.count_processes("auto") == gpus.count_processes("cpu") >= 1
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES is ''"):
        gpus.count_processes("gpu")


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({"ROCR_VISIBLE_DEVICES": "4,5,6"}, ["0", "1", "2"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,1"}, ["2", "1"]),
        ({"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "0,1"}, ["3"]),
        ({"CUDA_VISIBLE_DEVICES": "0,0"}, []),
    ],
)
def test_the_variables_are_read_as_torch_reads_them(monkeypatch, variables, visible):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os.path, "exists", lambda path: False)  # NVIDIA's driver is absent.
    assert machine.visible_gpus() == visible


def test_without_a_driver_auto_does_not_believe_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(1000))))
    assert gpus.count_processes("auto") < 1000


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", [{4, 5, 6, 7, 12, 13, 14, 15}] * 2 + [{0, 1, 2, 3, 8, 9, 10, 11}]),
        ("socket", [set(range(16))] * 3),
        ("exclusive", [{4, 5, 12, 13}, {6, 7, 14, 15}, {0, 1, 2, 3, 8, 9, 10, 11}]),
        ("core-complex", [{4, 5, 12, 13}, {6, 7, 14, 15}, {0, 1, 8, 9}]),
    ],
)
def test_ranks_are_bound_near_their_gpus(tmp_path, mode, expected):
    """One socket with two nodes of four cores, each of two threads. Two cores share a cache."""
    write(tmp_path / "devices/system/node", {"node0/cpulist": "0-3,8-11", "node1/cpulist": "4-7,12-15"})
    write(tmp_path / "bus/pci/devices", {"a/numa_node": 1, "b/numa_node": 1, "c/numa_node": -1})
    for cpu in range(16):
        facts = {"topology/thread_siblings_list": cpu % 8, "topology/physical_package_id": 0, "cache/index3/level": 3}
        write(tmp_path / f"devices/system/cpu/cpu{cpu}", {**facts, "cache/index3/shared_cpu_list": cpu % 8 // 2})
    topology = numa.Topology(frozenset(range(16)), "abc", tmp_path)
    assert [topology.cpus_for(mode, rank, 3) for rank in range(3)] == expected


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/pod/container", "pod/cpu.max": "400000 100000", "pod/container/cpu.max": "max 100000"},
        {"own": "3:cpu,cpuacct:/", "cpu,cpuacct/cpu.cfs_quota_us": 400_000, "cpu,cpuacct/cpu.cfs_period_us": 100_000},
    ],
)
def test_a_pods_quota_is_shared_among_its_own_ranks(tmp_path, monkeypatch, files):
    write(tmp_path, files)
    monkeypatch.setattr(cgroups, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "bound_cores", lambda: 96)
    assert [environment._threads_each(*ranks) for ranks in ((2, 2), (1, 1), (2, 16))] == [2, 4, 2]
