"""Children print lines of 100 bytes. The time runs from the first child's start until the last line is read.

python -m benchmarks.printing TRACKER_COMMAND|torchrun CHILDREN LINES
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.work import PADDING

_SCRIPT = f"""
import os, sys, time
rank = int(os.environ["RANK"])
print(f"began {{time.monotonic()}}")
for number in range(int(sys.argv[1])):
    print(f"#{{rank:03}} {{number:08}} {PADDING}")
"""


def measure(program: str, children: str, lines: str) -> dict[str, float]:
    Path("printing.py").write_text(_SCRIPT)
    command = [program, "run", f"-n{children}", "--", sys.executable]
    if program == "torchrun":
        torchrun = str(Path(sys.executable).with_name(program))
        command = [torchrun, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={children}", "--tee=3"]
    chunks, total = [], int(children) * int(lines)
    environment = {**os.environ, "PYTHONPATH": ""}  # A release must run its own code.
    with subprocess.Popen([*command, "printing.py", lines], stdout=subprocess.PIPE, bufsize=0, env=environment) as job:
        while chunk := job.stdout.read(1 << 20):
            chunks.append(chunk)
            ended = time.monotonic()
    output = b"".join(chunks)
    lost = total - len(set(re.findall(rb"#\d+ \d+", output)))
    assert program == "torchrun" or (lost, output.count(b"#")) == (0, total), "lines were lost or repeated"
    began = min(map(float, re.findall(rb"began ([\d.]+)", output)))
    return {"seconds": (ended - began) / total, "lost": 100 * lost / total}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
