"""Who is named for each fault of an unmodified script, on four gloo ranks over two launchers, and how soon.

python -m benchmarks.hangs [--repeats N] [CASE ...]
"""

import argparse
import contextlib
import os
import queue
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SCRIPT = Path(__file__).with_name("scripts") / "faulty_torch.py"
THRESHOLD, TARGET = 4, 3
STALLS = {
    "sleep": "A sleep",
    "lock": "A lock",
    "gil": "The GIL held",
    "stop": "SIGSTOP",
    "ddp": "Stuck in DDP",
    "subgroup": "Stuck in a subgroup",
    "ring": "Stuck in a ring of send and recv",
}
ENDINGS = {
    "mismatch": "A mismatched collective",
    "init": "Stuck before `init_process_group`",
    "raises": "A raise with slow clean-up",
    "exits": "An early exit with status 0",
}
HEALTHY = {
    "slow_import": "A slow import",
    "checkpoint": "A long checkpoint",
    "evaluation": "An evaluation on one rank",
    "slow_rank": "A slow rank",
    "debugger": "A rank at a breakpoint",
}
_BIN = Path(sys.executable).parent
_SIZE = 4


class Verdict(NamedTuple):
    is_right: bool
    seconds: float
    """Past the threshold for a stall, and from the fault for a failure."""
    text: str


class Job:
    """Two launchers, whose output is read as one."""

    def __init__(self, tool: str, cases: list[tuple[str, int]], folder: str, *flags: object) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.lines: list[str] = []
        self._unread: queue.SimpleQueue[tuple[float, str]] = queue.SimpleQueue()
        words = [SCRIPT, *(f"{case}:{rank}" for case, rank in cases)]
        if tool == "tracker":
            both = _BIN / "tracker", "run", "-n", 2, "--address-file", "address"
            hosting = "--serve", "--world-size", _SIZE, "--host", "127.0.0.1", *flags
            commands = [[*both, *hosting, sys.executable, *words], [*both, sys.executable, *words]]
        else:
            both = (
                _BIN / "torchrun",
                "--nnodes=2",
                "--nproc-per-node=2",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            )
            commands = [[*both, f"--node-rank={node}", *words] for node in range(2)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        variables = {**os.environ, "HOME": folder, "GLOO_SOCKET_IFNAME": "lo", "TRACKER_CONNECT_TIMEOUT": "60"}
        self.launchers = [
            subprocess.Popen(
                list(map(str, command)), cwd=folder, env={**variables, "TRACKER_TASK_ID": str(node)}, **pipes
            )
            for node, command in enumerate(commands)
        ]
        for launcher in self.launchers:
            threading.Thread(target=self._read, args=(launcher,), daemon=True).start()

    def expect(self, pattern: str, seconds: float = 120) -> tuple[float, re.Match[str] | None]:
        """The next line that matches, and when it came."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while True:
                at, line = self._unread.get(timeout=max(deadline - time.monotonic(), 0.001))
                if found := re.search(pattern, line):
                    return at, found
        return time.time(), None

    def begins(self, case: str) -> tuple[int, float]:
        _, found = self.expect(rf"begins {case} (\d+) ([\d.]+)")
        assert found, "".join(self.lines)
        return int(found[1]), float(found[2])

    def close(self) -> None:
        for launcher in self.launchers:
            launcher.terminate()
        for launcher in self.launchers:
            launcher.wait()

    def _read(self, launcher: subprocess.Popen[str]) -> None:
        for line in launcher.stdout:
            self.lines.append(line)
            self._unread.put((time.time(), line))


@contextlib.contextmanager
def running(tool: str, cases: list[tuple[str, int]], *flags: object) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Job(tool, cases, folder, *flags)) as job:
        yield job


def line_of(mark: str) -> int:
    return next(number for number, line in enumerate(SCRIPT.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))


def _stall(job: Job, tool: str, case: str, rank: int, began: float) -> Verdict:
    if tool == "torchrun":
        _, found = job.expect(rf"{SCRIPT.name}.*\b{line_of(case)}\b", began + THRESHOLD + TARGET - time.time())
        return Verdict(bool(found), 0, "")
    pattern, seconds = "^Stalled: .*", 60
    if case == "init":  # The others have not begun to wait until they have imported torch.
        pattern = "^Stalled: .*init_process_group.*"
    at, found = job.expect(pattern, seconds)
    text = found[0] if found else ""
    is_right = bool(re.match(rf"Stalled: rank {rank} on \S+ for \d+ s at \S*{SCRIPT.name}:{line_of(case)} in ", text))
    return Verdict(is_right, at - began - THRESHOLD, text)


def stalls(tool: str, cases: list[tuple[str, int]]) -> list[Verdict]:
    """One job, in which each culprit is released once it has been named."""
    verdicts = []
    with running(tool, cases, "--hang-warn", THRESHOLD) as job:
        for case, rank in cases:
            pid, began = job.begins(case)
            verdicts.append(_stall(job, tool, case, rank, began))
            os.kill(pid, signal.SIGUSR1)
            os.kill(pid, signal.SIGCONT)
    return verdicts


def ending(tool: str, case: str, rank: int) -> Verdict:
    with running(tool, [(case, rank)], "--hang-warn", THRESHOLD) as job:
        _, began = job.begins(case)
        if case in ("mismatch", "init"):
            return _stall(job, tool, case, rank, began)
        at, _ = job.expect("^First failure: .*" if tool == "tracker" else "Root Cause", 60)
        for launcher in job.launchers:
            launcher.wait(60)
        output = "".join(job.lines)
    if tool == "torchrun":  # Each of its launchers names a root cause of its own.
        return Verdict(set(re.findall(r"Root Cause.*?rank +: (\d+)", output, re.DOTALL)) == {str(rank)}, at - began, "")
    cause = rf"ValueError: bad shard.*\n(  .*\n)*.*line {line_of(case)}," if case == "raises" else "left early"
    return Verdict(
        bool(re.search(rf"^First failure: rank {rank} on \S+ {cause}", output, re.MULTILINE)), at - began, output
    )


def survives(cases: list[str], rank: int) -> bool:
    """Each lasts twice the timeout."""
    with running("tracker", [(case, rank) for case in cases], "--hang-timeout", THRESHOLD) as job:
        if "debugger" in cases:
            job.begins("debugger")
            time.sleep(2 * THRESHOLD)
            print("continue", file=job.launchers[rank // 2].stdin, flush=True)
        return [launcher.wait(300) for launcher in job.launchers] == [0, 0]


def table(repeats: int, chosen: list[str]) -> Iterator[str]:
    culprits = [(2 + number) % _SIZE for number in range(repeats)]
    stuck = [(case, rank) for case in STALLS if case in chosen for rank in culprits]
    results: dict[tuple[str, str], list[Verdict]] = {}
    for tool in ("tracker", "torchrun"):
        for (case, _), verdict in zip(stuck, stalls(tool, stuck) if stuck else (), strict=True):
            results.setdefault((tool, case), []).append(verdict)
        results |= {(tool, case): [ending(tool, case, rank) for rank in culprits] for case in ENDINGS if case in chosen}
    yield "| Fault | We name the rank and line | Seconds late | torchrun does |\n|---|---|---|---|"
    for case, name in (STALLS | ENDINGS).items():
        if case in chosen:
            ours, theirs = (sum(one.is_right for one in results[tool, case]) for tool in ("tracker", "torchrun"))
            seconds = [one.seconds for one in results["tracker", case]]
            spread = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
            yield f"| {name} | {ours} of {repeats} | {spread} | {theirs} of {repeats} |"
            print(
                *(one.text for one in results["tracker", case] if not one.is_right), sep="\n", end="", file=sys.stderr
            )
    if healthy := [case for case in HEALTHY if case in chosen]:
        survived = sum(survives(healthy, rank) for rank in culprits)
        yield f"\nJobs that went through all of these and were not killed: {survived} of {repeats}."
        yield from (f"- {HEALTHY[case]}" for case in healthy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=[*STALLS, *ENDINGS, *HEALTHY])
    parser.add_argument("--repeats", type=int, default=5)
    asked = parser.parse_args()
    for row in table(asked.repeats, asked.cases):
        print(row, flush=True)
