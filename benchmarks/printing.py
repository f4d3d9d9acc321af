"""Children print lines of 100 bytes. The time runs from the first child's start until the last line is read.

python -m benchmarks.printing TRACKER_COMMAND|torchrun CHILDREN LINES [secrets|no-secrets]

With a last argument, the lines are those of a training log, since a search for secrets skips padding too easily.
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
_LOGGED = "INFO epoch 3 | loss: 2.48113 | lr 3.0e-04 | 41,960 tokens/s | /data/shard-00417.tar ok"
_SECRETS = {
    "HF_TOKEN": "made_QpZrLmXcVbNwKdHsJfGtYuEaRiOoPlMnBv",
    "WANDB_API_KEY": "5f0c9a7e3b1d48626e9f0a7c5d3b1e8f4a6c2d90",
    "AWS_ACCESS_KEY_ID": "MADEUP7Q2ZL9XC4VB8NW",
    "AWS_SECRET_ACCESS_KEY": "m4De/uP7q2ZL9xC4vB8nW+k3Dh5Sj6Fg1Ty0UeAr",
    "DATABASE_URL": "postgres://me:made-up-pw-17@db/runs",
}


def measure(program: str, children: str, lines: str, variant: str = "") -> dict[str, float]:
    Path("printing.py").write_text(_SCRIPT.replace(PADDING, _LOGGED) if variant else _SCRIPT)
    command = [program, "run", f"-n{children}", "--", sys.executable]
    if program == "torchrun":
        torchrun = str(Path(sys.executable).with_name(program))
        command = [torchrun, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={children}", "--tee=3"]
    chunks, total = [], int(children) * int(lines)
    environment = {**os.environ, "PYTHONPATH": ""}  # A release must run its own code.
    environment |= _SECRETS if variant == "secrets" else {}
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
