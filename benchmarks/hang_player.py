"""Plays a job of the table of hangs on real launchers, and releases each stall once it has been judged."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import trace_file
from benchmarks.hang_judge import FAILED, MIDWAY, NOTED, STALLED, Report, Verdict, judge
from benchmarks.hang_model import ROOT, TIMEOUT, WARN, Case, Job, Kind, When
from benchmarks.hang_table import can_stage

_PATIENCE = 200  # For what is sure to come. On a busy machine, ranks can take minutes to start.
_REPORT = f"{NOTED}|{STALLED}|{FAILED}"
_RECORDED_SLACK = 7
_SLACK = 3  # By this long after a threshold, the tracker has acted on it.


class Options(NamedTuple):
    turn: int = 0
    """Moves the faults from rank to rank."""
    is_thorough: bool = False
    """Holds every stall until it is killed, or until tenfold has passed, and makes healthy cases last longer."""
    report_seconds: float = 8 * WARN
    """How long a report that is due may take."""
    traces: Path | None = None
    """The folder into which each run is recorded."""
    only_records: bool = False
    """Nothing is killed, and each stall is held past the timeout. So the trace does not depend on today's rules."""


@dataclass
class Line:
    at: float
    text: str
    """A report has its indented lines too."""


class Launchers:
    """Processes whose output is read as one."""

    def __init__(self, commands: Sequence[Sequence[object]], variables: dict[str, object], folder: str) -> None:
        self.lines: list[Line] = []
        self._changed = threading.Condition()
        self._open_pipes = len(commands)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        common = {**os.environ, "HOME": folder, "NO_COLOR": 1, "GLOO_SOCKET_IFNAME": "lo", **variables}
        self.processes = []
        for number, command in enumerate(commands):
            own = common | ({"TRACKER_TASK_ID": number} if len(commands) > 1 else {})
            env = {name: str(value) for name, value in own.items()}
            self.processes.append(subprocess.Popen(list(map(str, command)), cwd=folder, env=env, **pipes))
        self._readers = [threading.Thread(target=self._read, args=[one], daemon=True) for one in self.processes]
        for reader in self._readers:
            reader.start()

    def expect(self, pattern: str, until: float, since: float = 0) -> Line | None:
        """The first line that matches. It gives up at once when every launcher has ended."""

        def find() -> Line | None:
            return next((line for line in self.lines if line.at >= since and re.search(pattern, line.text)), None)

        with self._changed:
            self._changed.wait_for(lambda: find() or not self._open_pipes, until - time.time())
            return find()

    def close(self) -> None:
        running = [psutil.Process(process.pid) for process in self.processes if process.poll() is None]
        family = [*running, *(child for process in running for child in process.children(recursive=True))]
        for process in self.processes:
            process.terminate()
        for reader in self._readers:
            reader.join(30)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self.processes:
            process.wait()

    def _read(self, process: subprocess.Popen[str]) -> None:
        report = None
        for text in process.stdout:
            with self._changed:
                if report and text.startswith("  "):
                    report.text += f"\n{text.rstrip()}"
                else:
                    self.lines.append(Line(time.time(), text.rstrip()))
                    report = self.lines[-1] if re.match(f"{STALLED}|{FAILED}", text) else None
                self._changed.notify_all()
        with self._changed:
            self._open_pipes -= 1
            self._changed.notify_all()


def play(job: Job, options: Options = Options()) -> list[Verdict]:  # noqa: B008
    """If a case ends the job, another run takes up the rest."""
    turns = enumerate(filter(can_stage, job.cases), 2 + options.turn)
    left = [(case, turn % job.size if case.culprit is None else case.culprit) for turn, case in turns]
    verdicts: list[Verdict] = []
    while left[len(verdicts) :]:
        verdicts += _run(job, left[len(verdicts) :], options)
    return verdicts


def torchrun_is_right(job: Job, case: Case, culprit: int) -> bool:
    """Whether it prints a stall's line soon after our threshold, or its launchers agree on a failure's root cause."""
    torchrun = sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(job.launchers)}"
    common = *torchrun, "--master-addr=127.0.0.1", f"--master-port={_free_port()}"
    commands = [
        [*common, f"--nproc-per-node={ranks}", f"--node-rank={node}", job.script, f"{case.name}:{culprit}"]
        for node, ranks in enumerate(job.launchers)
    ]
    with _started(commands, dict(job.variables)) as launchers:
        if not (began := _await_beginning(launchers, case, since=0)):
            raise RuntimeError(f"{case.name} did not begin under torchrun:\n{_tail(launchers)}")
        if case.kind is Kind.STALL:
            pattern = rf"{job.script_name}.*\b{job.marks[case.line]}\b"
            return bool(launchers.expect(pattern, began + WARN + _SLACK))
        launchers.expect("(?!)", began + 60)
        output = "\n".join(line.text for line in launchers.lines)
    return set(re.findall(r"Root Cause.*?rank +: (\d+)", output, re.DOTALL)) == {str(culprit)}


def _run(job: Job, cases: list[tuple[Case, int]], options: Options) -> list[Verdict]:
    long_seconds = (MIDWAY if options.is_thorough else 1) * TIMEOUT + _SLACK
    variables = {"TRACKER_CONNECT_TIMEOUT": 60, "LONG_SECONDS": long_seconds, **job.variables}
    played = []
    raw = tempfile.TemporaryDirectory()
    with _started(_commands(job, cases, options, raw.name), variables) as launchers:
        ended = 0.0
        for number, (case, culprit) in enumerate(cases, 1):
            if not (began := _await_beginning(launchers, case, ended)):
                lost = Verdict(case, ["the job did not get this far"], said=_tail(launchers))
                break
            lost, is_last = None, number == len(cases)
            is_kill_awaited = _hold(launchers, case, began, is_last, options)
            if case.typed:
                time.sleep(long_seconds)
                stdin = launchers.processes[_launcher_of(job, culprit)].stdin
                with contextlib.suppress(BrokenPipeError):
                    print(case.typed, end="", file=stdin, flush=True)
            goes_on = _let_end(launchers, case, began)
            ended = began  # The next case may begin on one rank before another has said that this one is over.
            played.append((case, culprit, began, time.time(), is_kill_awaited, goes_on))
            if not goes_on:
                break
    with raw:
        if options.traces and played:
            spans = [trace_file.Span(case.name, culprit, began, until) for case, culprit, began, until, *_ in played]
            name = (
                job.id if cases[0][0].name == next(filter(can_stage, job.cases)).name else f"{job.id}+{spans[0].case}"
            )
            trace_file.pack(Path(raw.name), options.traces / name, job.script, spans)
    verdicts = []
    for case, culprit, began, until, is_kill_awaited, goes_on in played:  # Now that every report has been read whole.
        lines = (line for line in launchers.lines if began <= line.at <= until)
        reports = [Report(line.at - began, line.text) for line in lines if re.match(_REPORT, line.text)]
        verdict = judge(job, case, culprit, reports, was_kill_awaited=is_kill_awaited)
        if not goes_on and (case.release or case.kind is Kind.HEALTHY) and not any(one.is_failure for one in reports):
            verdict.mistakes.append("the job did not go on")
        verdicts.append(verdict)
    return verdicts + ([lost] if lost else [])


def _hold(launchers: Launchers, case: Case, began: float, is_last: bool, options: Options) -> bool:
    """Lets a fault last for as long as judging it takes. Says whether the job should have been killed by then."""
    if case.kind is Kind.FAILURE:
        launchers.expect(FAILED, began + _PATIENCE)
    if case.kind is not Kind.STALL:
        return False
    due = began + (10 * WARN if case.reported is When.TENFOLD else 0)
    seconds = _PATIENCE if case.once_it_says else options.report_seconds
    launchers.expect(f"{STALLED}.*{case.once_it_says}|{FAILED}", due + seconds, began)
    if options.only_records:
        launchers.expect(FAILED, max(began + TIMEOUT + _RECORDED_SLACK, time.time() + _SLACK))
        return False
    if case.killed is When.ON_TIME:
        if is_awaited := options.is_thorough or is_last or not case.release:
            launchers.expect(FAILED, began + TIMEOUT + options.report_seconds)
        return is_awaited
    launchers.expect(
        FAILED, began + (10 * TIMEOUT + options.report_seconds if options.is_thorough else TIMEOUT + _SLACK)
    )
    return options.is_thorough and case.killed is When.TENFOLD


def _let_end(launchers: Launchers, case: Case, began: float) -> bool:
    """Says whether the job has gone on."""
    if launchers.expect(FAILED, until=0) or not (case.release or case.kind is Kind.HEALTHY):
        return False
    for line in list(launchers.lines):
        if line.at >= began and (found := _beginning(case).search(line.text)):
            for number in case.release:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(found["pid"]), number)
    last = launchers.expect(rf"ends {case.name}$|{FAILED}", time.time() + _PATIENCE, began)
    return bool(last) and not re.match(FAILED, last.text)


def _await_beginning(launchers: Launchers, case: Case, since: float) -> float | None:
    line = launchers.expect(_beginning(case).pattern, time.time() + _PATIENCE, since)
    return float(_beginning(case).search(line.text)["time"]) if line else None


def _beginning(case: Case) -> re.Pattern[str]:
    return re.compile(rf"begins {case.name} (?P<pid>\d+) (?P<time>[\d.]+)")


def _commands(job: Job, cases: list[tuple[Case, int]], options: Options, raw: str) -> list[list[object]]:
    program = (ROOT / "benchmarks/tracer.py", raw) if options.traces else ("-m", "tracker")
    run = sys.executable, *program, "run", "--grace", 2
    script = "--", job.python, job.script, *(f"{case.name}:{culprit}" for case, culprit in cases)
    rules = () if cases[0][0].kind is Kind.FAILURE else ("--hang-warn", WARN, "--hang-timeout", TIMEOUT)
    rules = rules[:2] if options.only_records else rules
    if job.mpirun:
        where = "--hosts", "localhost", "--port", _free_port()
        return [[*job.mpirun, "-n", job.size, *run, "-n", 1, *where, *rules, *script]]
    hosting = "--serve", "--world-size", job.size, "--host", "127.0.0.1", *rules
    return [
        [*run, "-n", ranks, "--address-file", "address", *(() if number else hosting), *script]
        for number, ranks in enumerate(job.launchers)
    ]


@contextlib.contextmanager
def _started(commands: Sequence[Sequence[object]], variables: dict[str, object]) -> Iterator[Launchers]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(Launchers(commands, variables, folder)) as launchers,
    ):
        yield launchers


def _launcher_of(job: Job, rank: int) -> int:
    return [number for number, ranks in enumerate(job.launchers) for _ in range(ranks)][rank]


def _tail(launchers: Launchers) -> str:
    return "\n".join(line.text for line in launchers.lines[-40:])


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]
