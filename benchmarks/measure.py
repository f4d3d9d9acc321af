"""Runs, in turns, and their medians."""

import contextlib
import json
import os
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
GIVE_UP_SECONDS = 60


@dataclass(frozen=True)
class Figure:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def show(self, unit: str) -> str:
        scale = {"s": 1, "ms": 1e3, "µs": 1e6, "MiB": 2**-20, "%": 1}[unit]
        low, middle, high = (_rounded(value * scale) for value in (min(self.values), self.median, max(self.values)))
        return f"{middle} {unit}" + (f" ({low} to {high})" if low != high else "")


def interleave(rounds: int, *runs: Run) -> list[dict[str, Figure]]:
    """Taking turns makes the machine's drift fall on all alike."""
    results: list[defaultdict[str, list[float]]] = [defaultdict(list) for _ in runs]
    for _ in range(rounds):
        for run, result in zip(runs, results, strict=True):
            for name, value in run().items():
                result[name].append(value)
    return [{name: Figure(values) for name, values in result.items()} for result in results]


def output_of(*command: object, seconds: float = 600) -> str:
    """In a folder and a process group of its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as err,
    ):
        environment = {
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parents[1]),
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


def module(name: str, *arguments: object, seconds: float = 600) -> Run:
    """A run of one of our modules that prints its figures as JSON."""
    return lambda: json.loads(output_of(sys.executable, "-m", name, *arguments, seconds=seconds).splitlines()[-1])


def crowd(contender: str, size: int, work: str = "form", *amount: int) -> Run:
    return module("benchmarks.crowd", contender, size, work, *amount)


def at_most_a_minute(contender: str, size: int) -> Run:
    """For a peer that may never form. A run that is given up counts as the time that it was given."""

    def run() -> dict[str, float]:
        try:
            return module("benchmarks.crowd", contender, size, "form", seconds=GIVE_UP_SECONDS + 10)()
        except TimeoutError:
            return {"seconds": GIVE_UP_SECONDS}

    return run


def command(name: str, *arguments: object) -> Run:
    def run() -> dict[str, float]:
        started = time.perf_counter()
        output_of(Path(sys.executable).with_name(name), *arguments)
        return {"seconds": time.perf_counter() - started}

    return run


def importing(statement: str) -> Run:
    code = (
        f"import time; t = time.perf_counter(); {statement}; t = time.perf_counter() - t; import json, psutil; "
        "print(json.dumps({'seconds': t, 'memory': psutil.Process().memory_info().rss}))"
    )
    return lambda: json.loads(output_of(sys.executable, "-c", code))


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _time_out(*ignored: object) -> None:
    raise TimeoutError
