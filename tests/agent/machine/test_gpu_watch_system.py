"""GPUs as jobs meet them, through the real pynvml on a mock of NVML."""

import re
import urllib.request

import pytest

from support.lab import HOST, ROOT, eventually, free_port
from support.nvml import WAITS_IN_NCCL, Gpus

ON_A_GPU = """
import os, time
from support.nvml import Gpus
Gpus().hold(int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])][-4:][0]))
print("up", flush=True)
while not os.path.exists("go"): time.sleep(0.02)
"""


@pytest.fixture
def gpus(lab):
    return Gpus.make(lab.folder / "gpus", 4)


def on(gpus, visible="3,GPU-1abc"):
    return gpus.variables | {"PYTHONPATH": ROOT / "tests", "CUDA_VISIBLE_DEVICES": visible}


def placed(lab):
    return {gpu["index"]: gpu["ranks"] for host in lab.status()["hosts"] for gpu in host["gpus"] if gpu["ranks"]}


def test_a_throttled_gpu_is_named_once_with_its_rank_and_shows_everywhere(lab, gpus):
    gpus.set(0, reasons=0x40)  # It is not ours.
    gpus.set(1, reasons=0x40, temperature=91, **WAITS_IN_NCCL)
    port = free_port()
    job = lab.run_plain("gpu", ON_A_GPU, "--http-port", port, "--no-auth", env=on(gpus))
    job.expect(rf"^Warning: GPU 1 on {HOST}, used by rank 1, is throttled \(too hot, at 91 °C\)")
    status = lab.status()
    assert [(gpu["index"], gpu["ranks"], gpu["throttled"]) for gpu in status["hosts"][0]["gpus"]] == [
        (3, [0], None),
        (1, [1], "too hot"),
    ]
    assert [one["kind"] for one in status["warnings"]] == ["gpu_throttled"]
    assert [(gpu["utilization"], gpu["power"], gpu["waiting"]) for gpu in status["hosts"][0]["gpus"]] == [
        (98, 660, False),
        (100, 131, True),
    ]
    line = "  GPU 1 (rank 1): 1 GiB of 80 GiB, 19% of full power (probably waiting), 91 °C, throttled (too hot)"
    assert line in lab.ask("status").ends().out
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        metrics = dict(line.rsplit(" ", 1) for line in reply.read().decode().splitlines() if line[0] != "#")
    assert (metrics['tracker_gpus{state="throttled"}'], metrics["tracker_gpu_temperature_celsius"]) == ("1.0", "91.0")
    assert (metrics["tracker_gpus_waiting"], metrics["tracker_gpu_utilization_ratio"]) == ("1.0", "0.99")
    assert float(metrics["tracker_gpu_power_ratio"]) == pytest.approx((660 + 131) / 1400)
    assert 0 < float(metrics["tracker_memory_used_bytes"]) < float(metrics["tracker_memory_limit_bytes"])
    lab.touch()
    assert job.ends().err.count("Warning:") == 1


def test_a_rank_that_hangs_on_a_gpu_that_has_fallen_off_the_bus(lab, gpus):
    code = f"""{ON_A_GPU}
import worker
with worker.bootstrap() as group:
    group.barrier()
    while group.rank: time.sleep(600)
    group.barrier()
"""
    job = lab.run_plain(2, code, "--hang-timeout", 3, env=on(gpus))
    job.expect("up")
    eventually(lambda: len(placed(lab)) == 2)
    gpus.log_xid(1, 79)
    gpus.set(1, error=15)
    job.expect("^Warning: GPU 1 .* used by rank 1, is faulty: .*fallen off the bus")
    lab.touch()
    job.wait()
    assert re.search(
        "^First failure: rank 1 .*: GPU fault on GPU 1: Xid 79, it has fallen off.* hung for", job.err, re.M
    )


def test_a_kernels_assertion_shows_once_and_the_files_have_every_line(lab, gpus):
    code = """
    import sys
    from support import gpu_errors
    line = gpu_errors.printed("device-side-assert")[0]
    sys.stderr.write("".join(line.replace("[0,0,0]", f"[{thread},0,0]") + "\\n" for thread in range(2048)))
    raise RuntimeError("CUDA error: device-side assert triggered")
    """
    job = lab.run_plain(1, code, "--log-file", "log", env=on(gpus)).ends(1)
    assert re.search("^First failure: rank 0 .*: an assertion failed on the GPU, in vectorized_gather", job.err, re.M)
    assert 0 < (job.out + job.err).count("] Assertion `") <= 2  # As it was printed, and among the last lines.
    assert job.err.count("other threads failed the same assertion") == 1
    assert (lab.folder / "log").read_text().count("] Assertion `") == 2048


def test_a_wedged_driver_costs_only_its_readings(lab, gpus):
    code = f"{ON_A_GPU}raise RuntimeError('CUDA error: uncorrectable NVLink error detected during the execution')"
    gpus.wedge()
    job = lab.run_plain(1, code, env=on(gpus, "2"))
    job.expect("up")
    (host,) = eventually(lambda: lab.status()["hosts"])
    assert host["memory_used"] and not host["gpus"]
    lab.touch()
    assert "GPU fault, probably on GPU 2: uncorrectable NVLink error" in job.ends(1).err


def test_nothing_that_reads_the_machine_is_loaded_before_the_ranks_start(lab, gpus):
    code = """
    from tracker.agent.system.process import Runner
    from tracker.cli import main
    start = Runner.start
    def noting(runner, program):
        loaded = [name for name in ("psutil", "pynvml", "tracker.agent.machine.vitals") if name in sys.modules]
        if program.command[0] == "sleep": print("loaded", loaded)
        return start(runner, program)
    Runner.start = noting
    sys.argv[1:] = ["run", "-n", "2", "--", "sleep", "0.5"]
    main()
    """
    assert lab.python(code, env=gpus.variables).ends().out == "loaded []\n" * 2
