"""What encrypting costs. Each case prints its figures as JSON.

python -m benchmarks.encryption one_machine MODE | hosts COUNT MODE        MODE is encrypted or plaintext
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from benchmarks.preflight import APART, TRACKER, imported_by

_FLAGS = {"encrypted": (), "plaintext": ("--plaintext",)}


def _is_of_encryption(module: str) -> bool:
    return module.startswith("cryptography") or module.endswith(".certificates")


def one_machine(mode: str) -> dict[str, float]:
    """`modules` counts those of encryption that the launcher and its children import."""
    command = TRACKER, "run", "-n2", *_FLAGS[mode], "--", sys.executable, "-c", "import worker; worker.bootstrap()"
    modules = imported_by(command)
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return {"seconds": time.perf_counter() - began, "modules": sum(map(_is_of_encryption, modules))}


def hosts(count: str, mode: str) -> dict[str, float]:
    """Empty where the system allows no namespaces."""
    if not subprocess.run([*APART, "true"], capture_output=True).returncode:
        os.execvp(APART[0], [*APART, sys.executable, "-m", "benchmarks.encryption", "hosts_here", count, mode])
    return {}


def hosts_here(count: str, mode: str) -> dict[str, float]:
    """The time that the first launcher takes to listen, and then the last takes from its start to the last rank's.

    Those between start off the clock. Real hosts start side by side, and here they would queue for the same cores.
    """
    size, launchers = int(count), []
    with import_module("support.network").Network() as network, tempfile.TemporaryDirectory() as folder:
        (names := Path(folder, "hosts")).write_text("".join(f"10.77.0.{n} n{n}\n" for n in range(1, size + 1)))
        first, *between, last = (network.host(f"n{n}", f"10.77.0.{n}", hosts_file=names) for n in range(1, size + 1))
        words = TRACKER, "run", "--hosts", f"n[1-{size}]", *_FLAGS[mode], "--", "date", "+started %s.%N"

        def start(host: list[str]) -> float:
            began = time.time()
            launchers.append(
                subprocess.Popen([*host, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            )
            return began

        def heard(text: str) -> float:
            next(line for line in launchers[0].stderr if text in line)
            return time.time()

        try:
            began = start(first)
            listening = heard("listening on") - began
            for host in between:
                start(host)
            heard(f"{size - 1} of {size} joined")
            began = start(last)
            outputs = [launcher.communicate(timeout=60) for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.kill()
    starts = [float(at) for at in re.findall(r"started (\S+)", outputs[0][0])]
    assert len(starts) == size, outputs
    return {"seconds": listening + max(starts) - began}


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    cases = {case.__name__: case for case in (one_machine, hosts, hosts_here)}
    print(json.dumps(cases[sys.argv[1]](*sys.argv[2:])), flush=True)
