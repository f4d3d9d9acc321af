"""Records traces, which tests/core/test_traces.py then plays.

A NAME is a suite or a job of the table of hangs, or a healthy program's file. Such a program's first line gives its
ranks, as in `# n=2`, and it takes the seconds of --hang-warn from the variable W.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import trace_file
from benchmarks.hang_model import HEALTHY_WARN, ROOT, WARN
from benchmarks.hang_player import Options, play
from benchmarks.hangs import select


def record_healthy(script: Path) -> None:
    ranks = re.match(r"# n=(\d+)", script.read_text())[1]
    with tempfile.TemporaryDirectory() as raw, tempfile.TemporaryDirectory() as home:
        env = os.environ | {"W": str(HEALTHY_WARN), "HOME": home, "GLOO_SOCKET_IFNAME": "lo"}
        command = sys.executable, ROOT / "benchmarks/tracer.py", raw, "run", "-n", ranks, script
        subprocess.run(command, cwd=home, env=env, check=True, capture_output=True)
        trace_file.pack(Path(raw), trace_file.FOLDER / "healthy" / script.stem, script, [])


def record(name: str) -> str:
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
