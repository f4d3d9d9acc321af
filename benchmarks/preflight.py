"""What the pre-flight check costs: on one machine, for eight healthy hosts, and in the tracker of a large job.

python -m benchmarks.preflight [--repeats N] [one-machine] [eight-hosts] [tracker]

The hosts are network namespaces, which need root. It exits with status 1 if a target is missed.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

_TRACKER = (sys.executable, "-m", "tracker")
_MODES = ("off", "warn")
_CHECKS_MODULES = re.compile(
    r"\| +([\w.]*(?:preflight|core\.checks|checks\.(?:net|same|inter)|readers\.modules)[\w.]*)$", re.M
)
_HOSTS, _LONGEST_DELAY = 8, 0.3
_SIZES, _MOST_GROWTH = (1000, 10_000), 12.0

Row = tuple[str, bool]
"""What was measured, and whether it meets its target."""


def one_machine(repeats: int) -> Row:
    def command(mode: str) -> list[str]:
        return [*_TRACKER, "run", "-n", "2", "--preflight", mode, "--", sys.executable, "-c", "pass"]

    def seconds(mode: str) -> float:
        began = time.monotonic()
        subprocess.run(command(mode), check=True, capture_output=True)
        return time.monotonic() - began

    off, warn = _medians(seconds, repeats)
    traced = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    output = subprocess.run(command("warn"), check=True, capture_output=True, text=True, env=traced)
    loaded = _CHECKS_MODULES.findall(output.stdout + output.stderr)
    return f"One machine: {warn:.3f} s, and {off:.3f} s with off; {len(loaded)} of the check's modules load", not loaded


def eight_hosts(repeats: int) -> Row:
    """From the moment at which the last launcher is let go, with its imports done, to the last rank's start."""
    with import_module("support.network").Network() as network, tempfile.TemporaryDirectory() as folder:
        hosts_file = Path(folder, "hosts")
        hosts_file.write_text("".join(f"10.77.0.{n} n{n}\n" for n in range(1, _HOSTS + 1)))
        hosts = [network.host(f"n{n}", f"10.77.0.{n}", hosts_file=hosts_file) for n in range(1, _HOSTS + 1)]
        off, warn = _medians(lambda mode: _start_on(hosts, mode, Path(folder)), repeats)
    words = f"{_HOSTS} hosts start {warn - off:.3f} s later: after {warn:.3f} s, and {off:.3f} s with off"
    return words, warn - off < _LONGEST_DELAY


def tracker(repeats: int) -> Row:
    """The core's CPU time, from the first join to the assignments, with simulated launchers."""

    def seconds(size: int) -> float:
        job = import_module("support.checked_job").CheckedJob(size).join(*range(size)).run(1)
        assert len(job.hosts) == size and len(job.dialled) > size and not job.warnings
        return float(job.core_seconds)

    runs = [[seconds(size) for size in _SIZES] for _ in range(repeats)]
    small, large = map(statistics.median, zip(*runs, strict=True))
    words = f"The tracker: {small:.3f} s for {_SIZES[0]:,} launchers, and {large:.3f} s for {_SIZES[1]:,}"
    return f"{words}, which is {large / small:.1f} times as much", large / small <= _MOST_GROWTH


def _start_on(hosts: Sequence[Sequence[str]], mode: str, folder: Path) -> float:
    """The last launcher waits in its health check until all others have joined."""
    gate, address = folder / "gate", ("--address-file", str(folder / "address"))
    os.mkfifo(gate)
    first = ("--serve", "--world-size", str(len(hosts)), "--preflight", mode)
    flags = [first, *[()] * (len(hosts) - 2), ("--health-check", f"cat {gate}")]
    launchers = [
        subprocess.Popen(
            [*host, *_TRACKER, "run", "-n", "1", *address, *own, "--", "date", "+started %s.%N"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for host, own in zip(hosts, flags, strict=True)
    ]
    try:
        assert launchers[0].stderr
        next(line for line in launchers[0].stderr if f"{len(hosts) - 1} of {len(hosts)} joined" in line)
        with gate.open("w"):
            time.sleep(0.2)
            began = time.time()
        outputs = [launcher.communicate(timeout=60)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()
    for path in (gate, folder / "address"):
        path.unlink(missing_ok=True)
    starts = [float(at) for at in re.findall(r"started (\S+)", outputs[0])]
    assert len(starts) == len(hosts), outputs
    return max(starts) - began


def _medians(measure: Callable[[str], float], repeats: int) -> list[float]:
    """By mode. The modes take turns, so that a busy spell of the machine falls on both."""
    runs = [[measure(mode) for mode in _MODES] for _ in range(repeats)]
    return [statistics.median(own) for own in zip(*runs, strict=True)]


def main() -> int:
    sections = {section.__name__.replace("_", "-"): section for section in (one_machine, eight_hosts, tracker)}
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", default=list(sections), help=" ".join(sections))
    parser.add_argument("--repeats", type=int, default=7)
    asked = parser.parse_args()
    if unknown := set(asked.sections) - set(sections):
        parser.error(f"there is no section {min(unknown)}; choose among {', '.join(sections)}")
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    is_missed = False
    for name in asked.sections:
        words, is_met = sections[name](asked.repeats)
        print(f"{words}. The target is {'met' if is_met else 'MISSED'}.", flush=True)
        is_missed |= not is_met
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
