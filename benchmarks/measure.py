"""Runs, in turns, and their medians."""

import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Run = Callable[[], dict[str, float]]
RELEASE = "d1a72a5"
_OWN_RUN_FOLDER = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-"
_ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Install:
    bin: Path
    source: Path


TODAY = Install(Path(sys.executable).parent, _ROOT)
RELEASED = Install(_ROOT / f".venv-{RELEASE}/bin", _ROOT / f".venv-{RELEASE}/source")


@dataclass(frozen=True)
class Ours:
    """A run of ours, which is made for today's code and for the release's."""

    make: Callable[[Install], Run]


@dataclass(frozen=True)
class Figure:
    values: list[float]
    released: "Figure | None" = None

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def show(self, unit: str) -> str:
        scale = {"s": 1, "ms": 1e3, "µs": 1e6, "MiB": 2**-20, "%": 1}[unit]
        low, middle, high = (_rounded(value * scale) for value in (min(self.values), self.median, max(self.values)))
        return f"{middle} {unit}" + (f" ({low} to {high})" if low != high else "")


def interleave(rounds: int, *runs: Run | Ours) -> list[dict[str, Figure]]:
    """Taking turns makes the machine's drift fall on all alike."""
    twins = [[run.make(TODAY), run.make(RELEASED)] if isinstance(run, Ours) else [run] for run in runs]
    values: defaultdict[tuple[Run, str], list[float]] = defaultdict(list)
    for number in range(rounds):
        for twin in twins:
            for run in twin[:: -1 if number % 2 else 1]:
                for name, value in run().items():
                    values[run, name].append(value)
    return [
        {
            name: Figure(own, Figure(values[twin[1], name]) if twin[1:] and (twin[1], name) in values else None)
            for (run, name), own in values.items()
            if run is twin[0]
        }
        for twin in twins
    ]


def output_of(*command: object, seconds: float = 600, install: Install = TODAY) -> str:
    """In a folder and a process group of its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as err,
    ):
        environment = {
            **os.environ,
            "PYTHONPATH": str(install.source),
            "HOME": folder,
            "JAX_PLATFORMS": "cpu",
        }
        for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
            environment.pop(name, None)
        options = {"cwd": folder, "env": environment, "stdout": out, "stderr": err, "start_new_session": True}
        with subprocess.Popen(list(map(str, command)), **options) as process:
            signal.signal(signal.SIGALRM, _time_out)
            signal.alarm(int(seconds))  # Popen's own timeout polls, which would blur short runs.
            try:
                status = process.wait()
            finally:
                signal.alarm(0)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        err.seek(0)
        assert status == 0, f"{command} failed:\n{err.read()[-3000:]}"
        return out.read()


def module(
    name: str, *arguments: object, seconds: float = 600, install: Install = TODAY, has_hosts: bool = False
) -> Run:
    """A run of one of our modules that prints its figures as JSON. With `has_hosts`, it may make network namespaces."""
    prefix = _OWN_RUN_FOLDER if has_hosts else ()
    words = *prefix, install.bin / "python", "-m", name, *arguments
    return lambda: json.loads(output_of(*words, seconds=seconds, install=install).splitlines()[-1])


def in_both(name: str, *arguments: object) -> Ours:
    """A module that the release has too, so that each measures its own code."""
    return Ours(lambda install: module(name, *arguments, install=install))


def crowd(contender: str, size: int, work: str = "form", *amount: int) -> Run | Ours:
    def make(install: Install) -> Run:
        return module("benchmarks.crowd", contender, size, work, *amount, install=install)

    return Ours(make) if contender.startswith("our") else make(TODAY)


def launched(size: int, work: str = "form", *amount: int) -> Ours:
    return Ours(lambda install: module("benchmarks.crowd", install.bin, size, work, *amount))


def swarm(*arguments: object) -> Ours:
    """Today's simulated members, for either tracker."""
    return Ours(lambda install: module("benchmarks.swarm", install.bin / "tracker", *arguments))


def command(name: str, *arguments: object, install: Install = TODAY) -> Run:
    def run() -> dict[str, float]:
        started = time.perf_counter()
        output_of(install.bin / name, *arguments, install=install)
        return {"seconds": time.perf_counter() - started}

    return run


def importing(statement: str, install: Install = TODAY, *, as_child: bool = False) -> Run:
    code = (
        f"import time; t = time.perf_counter(); {statement}; t = time.perf_counter() - t; import json, psutil; "
        "print(json.dumps({'seconds': t, 'memory': psutil.Process().memory_info().rss}))"
    )
    launcher = (install.bin / "tracker", "run", "-n1", "--") if as_child else ()
    return lambda: json.loads(
        re.search("{.*}", output_of(*launcher, install.bin / "python", "-c", code, install=install))[0]
    )


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time_out(*ignored: object) -> None:
    raise TimeoutError
