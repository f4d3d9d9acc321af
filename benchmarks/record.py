"""Records traces, which tests/core/diagnosis/test_traces.py then plays.

A NAME is a suite or a job of the table of hangs, `training/ID` of the table of training, or a healthy program's file.
Such a program's first line gives its
ranks, as in `# n=2`, and it takes the seconds of --hang-warn from the variable W.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import trace_file
from benchmarks.hang_model import HEALTHY_WARN, ROOT, WARN
from benchmarks.hang_player import Options, play
from benchmarks.hangs import select
from benchmarks.probe import mock_gpus
from benchmarks.training_table import CASES, WINDOW, Case


def record_healthy(script: Path) -> None:
    ranks = re.match(r"# n=(\d+)", script.read_text())[1]
    with tempfile.TemporaryDirectory() as raw, tempfile.TemporaryDirectory() as home:
        env = os.environ | {"W": str(HEALTHY_WARN), "HOME": home, "GLOO_SOCKET_IFNAME": "lo"}
        flags = "-n", ranks, "--slow-window", str(HEALTHY_WARN)  # So that the probe's glances scale with the phases.
        command = sys.executable, ROOT / "benchmarks/tracer.py", raw, "run", *flags, script
        subprocess.run(command, cwd=home, env=env, check=True, capture_output=True)
        trace_file.pack(Path(raw), trace_file.FOLDER / "healthy" / script.stem, script, [])


def record_training(case: Case) -> str:
    """Returns what the tracker has said."""
    with tempfile.TemporaryDirectory() as raw, tempfile.TemporaryDirectory() as home:
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = f"{one.getsockname()[1]} {other.getsockname()[1]}"
        env = os.environ | {"PORTS": ports, "HOME": home, "GLOO_SOCKET_IFNAME": "lo"}
        env |= mock_gpus(Path(home, "gpus"), case.gpus) if case.gpus else {}
        flags = "-n", str(case.ranks), "--slow-window", str(WINDOW)
        command = sys.executable, ROOT / "benchmarks/tracer.py", raw, "run", *flags, case.script, case.name
        said = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True).stderr
        trace_file.pack(Path(raw), trace_file.FOLDER / "training" / case.id, case.script, [])
    return "\n  ".join([case.id, *re.findall(r"^(?:Warning|First failure|tracker: the).*", said, re.MULTILINE)])


def record(name: str) -> str:
    if name.startswith("training/"):
        return "\n".join(record_training(case) for case in CASES if fnmatch(f"training/{case.id}", name))
    if name.endswith(".py"):
        record_healthy(Path(name).absolute())
        return name
    options = Options(report_seconds=3 * WARN, traces=trace_file.FOLDER / "table", only_records=True)
    verdicts = [verdict for job in select([name]) for verdict in play(job, options)]
    return "\n".join([name, *(f"  {one.case.name}: {one.mistakes} {one.said}" for one in verdicts if one.mistakes)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.record", description=__doc__)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--parallel", type=int, default=2, help="how many jobs run at once [2]")
    asked = parser.parse_args()
    with ThreadPoolExecutor(asked.parallel) as pool:
        for said in pool.map(record, asked.names):
            print(said, flush=True)


if __name__ == "__main__":
    main()
