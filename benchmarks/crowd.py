"""One run of one contender: its processes are forked after their imports, and released together.

python -m benchmarks.crowd CONTENDER SIZE WORK [AMOUNT]

With `fresh:` before its name, they are started one by one instead, and share no heap, as on a real machine.
For a CONTENDER that is the `bin` folder of one of our installs, the processes are the children of real launchers.
"""

import gc
import importlib
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks import work as works

_SEATS = 8
Work = Callable[[Any, int], object]


class Gate:
    """Everyone who waits here goes on in the same instant."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()

    def open(self) -> float:
        opened_at = time.monotonic()
        os.close(self.writer)
        return opened_at


class Crowd:
    def __init__(self, contender: Any, size: int) -> None:
        self.contender, self.size = contender, size
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.gates = {name: Gate() for name in ("serve", "join", "work", "never")}
        self.pids: list[int] = []
        reports, self._report_to = os.pipe()
        self._reports = os.fdopen(reports)
        self.output, self._output_to = os.pipe()

    def start(self, work: Work, amount: int) -> None:
        gc.freeze()  # Otherwise a child's first collection would copy its parent's whole heap.
        self._fork(self._serve)
        for index in range(self.size):
            self._fork(lambda index=index: self._take_part(index, work, amount))
        self.gather()

    def serve(self) -> float:
        self.gates["serve"].open()
        said = b""
        while b"export" not in said:
            said += os.read(self.output, 4096)
        return time.monotonic()

    def formed_at(self) -> float:
        ranks, rosters, times = zip(*self.gather(), strict=True)
        assert sorted(ranks) == list(range(self.size)) and set(rosters) == {self.size}, "wrong ranks or rosters"
        return float(max(times))

    def gather(self) -> list[Any]:
        reports = [json.loads(self._reports.readline()) for _ in range(self.size)]
        assert "failed" not in reports, "a process failed"
        return reports

    def _fork(self, life: Callable[[], None]) -> None:
        if pid := os.fork():
            self.pids.append(pid)
            return
        try:
            for gate in self.gates.values():
                os.close(gate.writer)
            life()
            self._await("never")
        except BaseException:
            traceback.print_exc()
            self._report("failed")
        finally:
            os._exit(0)

    def _serve(self) -> None:
        os.dup2(self._output_to, 1)
        os.dup2(self._output_to, 2)
        sys.stdout.reconfigure(line_buffering=True)
        self._await("serve")
        self._server = self.contender.serve(self.size, self.port)
        print("export")

    def _take_part(self, index: int, work: Work, amount: int) -> None:
        self._report("ready")
        self._await("join")
        self._member = member = self.contender.Member(index, self.size, self.port)
        self._report((member.rank, len(member.roster), time.monotonic()))
        self._await("work")
        self._report(work(member, amount))

    def _await(self, gate: str) -> None:
        os.read(self.gates[gate].reader, 1)

    def _report(self, value: object) -> None:
        os.write(self._report_to, f"{json.dumps(value)}\n".encode())


class FreshCrowd(Crowd):
    def start(self, work: Work, amount: int) -> None:
        self._fork(self._serve)
        member = sys.executable, *self._script(work, amount), self.contender.__name__
        self.pids += [subprocess.Popen([*member, *map(str, (n, self.size, self.port))]).pid for n in range(self.size)]
        self.gather()

    def _script(self, work: Work, amount: int) -> list[str]:
        """It reaches our pipes through /proc."""
        pipes = [self._report_to, *(self.gates[name].reader for name in ("join", "work", "never"))]
        paths = (f"/proc/{os.getpid()}/fd/{pipe}" for pipe in pipes)
        return [str(Path(__file__).parent / "scripts/child.py"), work.__name__, str(amount), *paths]


class LaunchedCrowd(FreshCrowd):
    """`tracker serve`, and `tracker run` for every eight."""

    def start(self, work: Work, amount: int) -> None:
        environment = {**os.environ, "TRACKER_TOKEN": "benchmark", "PYTHONPATH": ""}
        tracker, seats = self.contender / "tracker", min(self.size, _SEATS)
        serve = [tracker, "serve", f"-n{self.size}", "--host=127.0.0.1", f"--port={self.port}"]
        self.pids.append(subprocess.Popen(serve, env=environment, stdout=self._output_to, stderr=self._output_to).pid)
        super().serve()
        run = [tracker, "run", f"-n{seats}", "--", self.contender / "python", *self._script(work, amount)]
        environment["TRACKER_ADDRESS"] = f"127.0.0.1:{self.port}"
        self.pids += [subprocess.Popen(run, env=environment).pid for _ in range(self.size // seats)]
        self.gather()
        time.sleep(self.size / 128)  # Each launcher takes 30 ms to start its vitals, and here all share two cores.

    def serve(self) -> float:
        return time.monotonic()


def form(crowd: Crowd, work: Work = works.nothing, amount: int = 0) -> dict[str, float]:
    crowd.start(work, amount)
    crowd.serve()
    time.sleep(0.1)
    released = crowd.gates["join"].open()
    return {"seconds": crowd.formed_at() - released}


def late(crowd: Crowd, seconds: int) -> dict[str, float]:
    crowd.start(works.nothing, 0)
    crowd.gates["join"].open()
    time.sleep(seconds)
    ready = crowd.serve()
    return {"seconds": crowd.formed_at() - ready}


def barrier(crowd: Crowd, times: int) -> dict[str, float]:
    form(crowd, works.barriers, times)
    crowd.gates["work"].open()
    return {"seconds": max(crowd.gather())}


def get(crowd: Crowd, times: int) -> dict[str, float]:
    form(crowd, works.gets, times)
    crowd.gates["work"].open()
    return {"seconds": max(crowd.gather())}


def log(crowd: Crowd, lines: int) -> dict[str, float]:
    """Lines of 100 bytes, counted once they are in the server's output."""
    form(crowd, works.lines, lines)
    chunks, count, total = [], 0, lines * crowd.size
    released = crowd.gates["work"].open()
    while count < total:
        chunks.append(os.read(crowd.output, 1 << 20))
        count += chunks[-1].count(b"#")
    seconds = time.monotonic() - released
    found = re.findall(rb"#(\d+) (\d+)", b"".join(chunks))
    assert len(set(found)) >= total - 1, "lines were repeated"  # The last may not have been read to its end.
    return {"seconds": seconds / total, "caller": max(crowd.gather())}


def endure(crowd: Crowd, lines: int) -> dict[str, float]:
    """The server's mean memory over the second tenth of the lines, and over the last. It swings with each batch."""
    form(crowd, works.endless_lines, lines)
    crowd.gates["work"].open()
    count, readings = 0, []
    for hundredth in range(1, 101):
        while count < lines * crowd.size * hundredth // 100:
            count += os.read(crowd.output, 1 << 20).count(b"#")
        readings.append(psutil.Process(crowd.pids[0]).memory_info().rss)
    return {"early": statistics.mean(readings[10:20]), "late": statistics.mean(readings[90:])}


def main(name: str, size: str, work: str, *amount: str) -> None:
    if os.path.isabs(name):
        crowd: Crowd = LaunchedCrowd(Path(name), int(size))
    else:
        is_fresh, _, name = name.rpartition(":")
        contender = importlib.import_module(f"benchmarks.contenders.{name}")
        crowd = (FreshCrowd if is_fresh else Crowd)(contender, int(size))
    try:
        result = {one.__name__: one for one in (form, late, barrier, get, log, endure)}[work](crowd, *map(int, amount))
    finally:
        for pid in crowd.pids:
            os.kill(pid, signal.SIGSTOP)  # First all of them, so that none reports the death of another.
        for pid in crowd.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
