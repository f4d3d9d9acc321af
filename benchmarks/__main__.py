"""python -m benchmarks [--quick] [--plot FILE] [SECTION ...]"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.suite import HEADER, Suite

_ALONE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", default=Suite.SECTIONS, help=" ".join(Suite.SECTIONS))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--here", action="store_true", help="stay out of a network namespace")
    asked = parser.parse_args()
    # TCPStore looks up each address in reverse. With no network that fails at once, so no DNS server is measured.
    if not asked.here and subprocess.run(["sh", "-c", '"$@" true', "-", *_ALONE], capture_output=True).returncode == 0:
        os.execvp(_ALONE[0], [*_ALONE, sys.executable, "-m", "benchmarks", "--here", *sys.argv[1:]])
    suite = Suite(asked.quick)
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
    for section in asked.sections:
        for row in getattr(suite, section)():
            print(f"| {' | '.join([*row[:-1], '' if asked.quick else row[-1]])} |", flush=True)
    if asked.plot:
        from benchmarks import plot

        plot.draw(suite.curves, asked.plot)


main()
