"""One run of one contender: its processes are forked after their imports, and released together.

python -m benchmarks.crowd CONTENDER SIZE WORK [AMOUNT]
"""

import gc
import importlib
import json
import os
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import psutil

_PADDING = "x" * 86


class Gate:
    """Everyone who waits here goes on in the same instant."""

    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()

    def open(self) -> float:
        opened_at = time.monotonic()
        os.close(self.writer)
        return opened_at


class Crowd:
    def __init__(self, contender: ModuleType, size: int) -> None:
        self.contender, self.size = contender, size
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.gates = {name: Gate() for name in ("serve", "join", "work", "never")}
        self.pids: list[int] = []
        reports, self._report_to = os.pipe()
        self._reports = os.fdopen(reports)
        self.output, self._output_to = os.pipe()

    def start(self, work: Callable[[Any], object]) -> None:
        gc.freeze()  # Otherwise a child's first collection would copy its parent's whole heap.
        self._fork(self._serve)
        for index in range(self.size):
            self._fork(lambda index=index: self._take_part(index, work))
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

    def _take_part(self, index: int, work: Callable[[Any], object]) -> None:
        self._report("ready")
        self._await("join")
        self._member = member = self.contender.Member(index, self.size, self.port)
        self._report((member.rank, len(member.roster), time.monotonic()))
        self._await("work")
        self._report(work(member))

    def _await(self, gate: str) -> None:
        os.read(self.gates[gate].reader, 1)

    def _report(self, value: object) -> None:
        os.write(self._report_to, f"{json.dumps(value)}\n".encode())


def form(crowd: Crowd, work: Callable[[Any], object] = id) -> dict[str, float]:
    crowd.start(work)
    crowd.serve()
    time.sleep(0.1)
    released = crowd.gates["join"].open()
    return {"seconds": crowd.formed_at() - released}


def late(crowd: Crowd, seconds: int) -> dict[str, float]:
    crowd.start(id)
    crowd.gates["join"].open()
    time.sleep(seconds)
    ready = crowd.serve()
    return {"seconds": crowd.formed_at() - ready}


def _repeat(action: Callable[[], object], times: int) -> float:
    action()
    started = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - started) / times


def barrier(crowd: Crowd, times: int) -> dict[str, float]:
    form(crowd, lambda member: _repeat(member.barrier, times))
    crowd.gates["work"].open()
    return {"seconds": max(crowd.gather())}


def get(crowd: Crowd, times: int) -> dict[str, float]:
    def work(member: Any) -> float:
        member.set()
        assert member.get() == b"value"
        return _repeat(member.get, times)

    form(crowd, work)
    crowd.gates["work"].open()
    return {"seconds": max(crowd.gather())}


def log(crowd: Crowd, lines: int) -> dict[str, float]:
    """Lines of 100 bytes, counted once they are in the server's output."""

    def work(member: Any) -> float:
        texts, send = [f"#{member.rank:03} {number:08} {_PADDING}" for number in range(lines)], member.log
        started = time.perf_counter()
        for text in texts:
            send(text)
        return (time.perf_counter() - started) / lines

    form(crowd, work)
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
    """The server's memory after a tenth of the lines, and at their end."""

    def work(member: Any) -> None:
        for number in range(lines):
            member.log(f"#{member.rank:03} {number:08} {_PADDING}")

    form(crowd, work)
    crowd.gates["work"].open()
    count, memory = 0, {}
    for name, goal in (("early", lines * crowd.size // 10), ("late", lines * crowd.size)):
        while count < goal:
            count += os.read(crowd.output, 1 << 20).count(b"#")
        memory[name] = psutil.Process(crowd.pids[0]).memory_info().rss
    return memory


def main(name: str, size: str, work: str, *amount: str) -> None:
    crowd = Crowd(importlib.import_module(f"benchmarks.contenders.{name}"), int(size))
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
