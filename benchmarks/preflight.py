"""What the pre-flight check costs. Each case prints its figures as JSON.

python -m benchmarks.preflight one_machine MODE | hosts COUNT MODE | tracker LAUNCHERS
"""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

TRACKER = str(Path(sys.executable).with_name("tracker"))
# With a /run of its own, `ip netns` needs no root, and the hosts vanish with this process however it ends.
APART = ("unshare", "--map-root-user", "--mount", "--net", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-")
_CHECKS_MODULE = re.compile(r"preflight|core\.checks|checks\.(network|sameness|interfaces)")


def imported_by(command: Sequence[str]) -> set[str]:
    """The modules that a launcher and its children import."""
    traced = subprocess.run(
        command, check=True, capture_output=True, text=True, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    )
    modules = set(re.findall(r"import time:.*\| +([\w.]+)$", traced.stdout + traced.stderr, re.MULTILINE))
    assert "tracker.agent.agent" in modules, "the trace does not show the launcher's imports"
    return modules


def one_machine(mode: str) -> dict[str, float]:
    """`modules` counts those that the launcher and its children import."""
    command = TRACKER, "run", "-n", "2", "--preflight", mode, "--", sys.executable, "-c", "pass"
    modules = imported_by(command)
    assert not [*filter(_CHECKS_MODULE.search, modules)], "the check is loaded on one machine"
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return {"seconds": time.perf_counter() - began, "modules": len(modules)}


def hosts(count: str, mode: str) -> dict[str, float]:
    """Empty where the system allows no namespaces."""
    if not subprocess.run([*APART, "true"], capture_output=True).returncode:
        os.execvp(APART[0], [*APART, sys.executable, "-m", "benchmarks.preflight", "hosts_here", count, mode])
    return {}


def hosts_here(count: str, mode: str) -> dict[str, float]:
    """From the moment at which the last launcher is let go, with its imports done, to the last rank's start."""
    numbers = range(1, int(count) + 1)
    with import_module("support.network").Network() as network, tempfile.TemporaryDirectory() as folder:
        hosts_file = Path(folder, "hosts")
        hosts_file.write_text("".join(f"10.77.0.{n} n{n}\n" for n in numbers))
        prefixes = [network.host(f"n{n}", f"10.77.0.{n}", hosts_file=hosts_file) for n in numbers]
        return {"seconds": _start_on(prefixes, mode, Path(folder))}


def tracker(launchers: str) -> dict[str, float]:
    """The core's CPU time, from the first join to the assignments, with simulated launchers."""
    size, make_job = int(launchers), import_module("support.checked_job").CheckedJob
    make_job(2).join(0, 1).run(1)  # The check's modules load once, whatever the size.
    gc.disable()  # `tracker serve` runs the collector by the clock, and not by the count of objects.
    job = make_job(size).join(*range(size)).run(1)
    assert len(job.hosts) == size and len(job.dialled) > size and not job.warnings
    return {"seconds": job.core_seconds}


def _start_on(prefixes: Sequence[Sequence[str]], mode: str, folder: Path) -> float:
    """The last launcher waits in its health check until all others have joined."""
    gate, address, size = folder / "gate", ("--address-file", str(folder / "address")), len(prefixes)
    os.mkfifo(gate)
    first = ("--serve", "--world-size", str(size), "--preflight", mode)
    flags = [first, *[()] * (size - 2), ("--health-check", f"cat {gate}")]
    launchers = [
        subprocess.Popen(
            [*prefix, TRACKER, "run", "-n", "1", *address, *own, "--", "date", "+started %s.%N"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for prefix, own in zip(prefixes, flags, strict=True)
    ]
    try:
        assert launchers[0].stderr
        next(line for line in launchers[0].stderr if f"{size - 1} of {size} joined" in line)
        with gate.open("w"):
            time.sleep(0.2)
            began = time.time()
        outputs = [launcher.communicate(timeout=60) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()
    starts = [float(at) for at in re.findall(r"started (\S+)", outputs[0][0])]
    assert len(starts) == size and "Network:" not in outputs[0][1], outputs
    return max(starts) - began


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    cases = {case.__name__: case for case in (one_machine, hosts, hosts_here, tracker)}
    print(json.dumps(cases[sys.argv[1]](*sys.argv[2:])), flush=True)
