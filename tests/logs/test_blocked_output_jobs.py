"""Pipes that are slow, full or unread."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from support.lab import HELLO, PATIENCE, eventually, form, full_pipe, is_alive
from tracker_proto import limits
from tracker_proto.errors import TrackerError
from worker import bootstrap, log_tracker

LINES = "with bootstrap():\n    for n in range(20_000): log_tracker(f'{n} ' + 'x' * 50)\n    assert flush_logs()"
EXPECTED = [f"{n} " + "x" * 50 for n in range(20_000)]


def read_slowly(reader, writer):
    """Stops and continues the writer between reads, which cuts its writes short."""
    chunks = []
    while chunk := os.read(reader, 30_000):
        chunks.append(chunk)
        for number in (signal.SIGSTOP, signal.SIGCONT):
            writer.signal(number)
            time.sleep(0.002)
    return [line.partition("] ")[2] for line in b"".join(chunks).decode().splitlines()]


@pytest.mark.parametrize("is_blocking", [True, False])
def test_every_line_reaches_a_slow_pipe_whole(lab, is_blocking):
    def piped(start):
        reader, writer = os.pipe()
        os.set_blocking(writer, is_blocking)
        process = start(stdout=writer, env={"PYTHONUNBUFFERED": 1})
        os.close(writer)
        return reader, process

    reader, tracker = piped(lambda **options: lab.serve(1, "--log-file", "log", **options))
    one = lab.worker(LINES)
    assert read_slowly(reader, tracker) == EXPECTED
    assert (one.wait(), tracker.wait()) == (0, 0)
    assert read_slowly(*piped(lambda **options: lab.tracker("logs", "--file", "log", **options))) == EXPECTED


PRINTS = """
    import sys
    for n in range(int(sys.argv[1])):
        print(n, "x" * 1000)
        if n % 100 == 0: open("printed", "w").write(str(n))
    raise KeyError("the end")
    """


def saved(lab):
    lines = (lab.folder / "log").read_text().split("\n")[:-1] if (lab.folder / "log").exists() else []
    return [line["message"] for line in map(json.loads, lines)]


def numbers(lines):
    return [int(words[-2]) for words in map(str.split, lines) if words[-1:] == ["x" * 1000]]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_files_are_whole_while_the_console_is_paused_and_a_failed_job_waits_for_it(lab, is_interrupted):
    job = lab.tracker("run", "--log-file", "log", lab.plain(PRINTS), 1000, stdout=subprocess.PIPE)
    job.expect("waiting for the console")
    assert numbers(saved(lab)) == list(range(1000)) and "KeyError: 'the end'" in saved(lab)
    assert job.complaints[-1] == (0, "KeyError: 'the end'") and job.running
    if is_interrupted:
        job.signal(signal.SIGINT)
        assert "`tracker logs" in job.ends(130).err
        assert numbers(lab.tracker("logs").ends().out.splitlines()) == list(range(1000))
    else:
        assert numbers(job.popen.stdout.read().decode().splitlines()) == list(range(1000))
        job.ends(1)


def test_a_paused_console_holds_the_job_back_past_every_timeout_and_costs_it_nothing(lab):
    flags = "--log-file", "log", "--heartbeat-timeout", 2, "--hang-warn", 1, "--hang-timeout", 1
    job = lab.tracker("run", *flags, lab.plain(PRINTS), 60_000, stdout=subprocess.PIPE)
    eventually(lambda: (lab.folder / "log").exists() and (lab.folder / "log").stat().st_size > limits.LOG_UNSHOWN_CHARS)
    time.sleep(8)
    assert int((lab.folder / "printed").read_text() or 0) < 50_000 and "Stalled" not in job.err
    assert numbers(job.popen.stdout.read().decode().splitlines()) == list(range(60_000))
    assert numbers(saved(lab)) == list(range(60_000)) and not numbers(text for _, text in job.ends(1).complaints)


def test_our_own_messages_never_land_inside_a_line(lab):
    job = lab.tracker("run", lab.plain(PRINTS), 2000, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert numbers(line.decode() for line in job.popen.stdout if not time.sleep(0.001)) == list(range(2000))


def test_a_full_stderr_holds_up_no_workers_error_or_exit(lab, embed):
    embed(3, address_file=lab.address_file)
    with full_pipe() as full:
        waiter = "try:\n    with bootstrap() as group: group.barrier()\nexcept worker.PeerFailed: os._exit(7)"
        stuck = "bootstrap(on_failure='exit'); time.sleep(600)"
        workers = [lab.worker(code, stderr=full) for code in (waiter, stuck)]
        lab.worker("bootstrap(); 1 / 0")
        assert [one.wait() for one in workers] == [7, 1]


def test_a_worker_that_cannot_print_its_traceback_is_named_all_the_same(lab):
    tracker = lab.serve(1)
    with full_pipe() as full:
        lab.worker("bootstrap(); 1 / 0", stderr=full)
        assert "ZeroDivisionError" in tracker.ends(1).err


@pytest.mark.parametrize("hosts", [True, False])
def test_a_full_stderr_keeps_no_launcher_from_ending_its_children(lab, embed, hosts):
    code = """
        if os.environ["RANK"] == "1": until("pid"); sys.exit(3)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with open("draft", "w") as file: file.write(str(os.getpid()))
        os.rename("draft", "pid"); time.sleep(600)
        """
    where = () if hosts else embed(2, address_file=lab.address_file) and ("--address-file", lab.address_file)
    with full_pipe() as full:
        lab.run(2, code, "--grace", 1, *where, stderr=full).ends(3)
    assert not is_alive(int((lab.folder / "pid").read_text()))


@pytest.mark.parametrize("has_launcher", [True, False])
def test_a_stalled_stdout_delays_no_restart_and_loses_no_line(lab, has_launcher):
    never = {"TRACKER_HEARTBEAT_TIMEOUT": 0}  # So a restart that waited for the lines would wait for ever.
    tracker = lab.serve(1, "--max-restarts", 1, stdout=subprocess.PIPE)
    if has_launcher:
        code = "for n in range(20_000): print(n)\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(1)"
        process = lab.run(1, code, "--address-file", lab.address_file, env=never)
    else:
        code = """
            for generation in range(2):
                try:
                    with bootstrap():
                        for n in range(20_000): log_tracker(n)
                        1 / generation
                except ZeroDivisionError: pass
            """
        process = lab.worker(code, env=never)
    tracker.expect("formed as generation 1")
    assert "    19999\n" in tracker.err
    assert len(tracker.popen.stdout.readlines()) == 40_000
    assert (tracker.wait(), process.wait()) == (0, 0)


def test_an_exit_from_on_log_ends_only_its_own_job(embed):
    sound, broken = embed(1), embed(1, on_log=lambda record: sys.exit(1))
    with bootstrap(**broken.worker_args()) as group:
        log_tracker("fatal")
        with pytest.raises(TrackerError, match="logs cannot be relayed"):
            group.store.get("never")
    assert "SystemExit(1)" in str(broken.done.exception(PATIENCE))
    form(sound, 1)[0].close()
    assert sound.done.result(PATIENCE) is None


def test_a_fifo_without_a_reader_is_waited_for_aloud(lab):
    os.mkfifo(lab.folder / "fifo")
    interrupted, served = (lab.run(1, HELLO, "--log-file", "fifo") for _ in range(2))
    tracker = lab.tracker("serve", "-n", 1, "--port", 0, "--log-file", "fifo")
    for process in (interrupted, served, tracker):
        process.expect("FIFO that nothing reads")
    for process in (interrupted, tracker):
        process.signal(signal.SIGTERM)
        process.ends(143)
    assert json.loads((lab.folder / "fifo").read_text())["message"] == "ack:0"
    served.ends()


def test_a_slow_pattern_hides_the_whole_line_and_holds_up_nothing_else(lab):
    tracker = lab.serve(1, "--log-pipeline", r"redact('(a|aa)+@') | redact('\S+@\S+')")
    code = """
        with bootstrap() as group:
            for n in range(1000):
                log_tracker("a" * 65_000 + "!@"); time.sleep(0.01); group.barrier(); print(n, flush=True)
        """
    lab.worker(code).expect("^100$")
    assert eventually(lambda: tracker.messages)[0] == (0, "[redacted] (all of it, because the pattern took too long)")
    tracker.signal(signal.SIGTERM)
    tracker.ends(143)


def test_lines_go_through_a_stdout_that_transforms_them(lab, embed):
    with gzip.open(lab.folder / "out.gz", "wt") as packed, contextlib.redirect_stdout(packed):
        tracker = embed(1, on_log=None)
        with bootstrap(**tracker.worker_args()):
            log_tracker("packed")
    assert gzip.decompress((lab.folder / "out.gz").read_bytes()).endswith(b"] packed\n")


def test_a_sink_that_wakes_after_the_tracker_has_gone_writes_into_no_other_file(lab, embed):
    flowing, entered = threading.Event(), threading.Event()
    tracker = embed(1, log_file=lab.folder / "log", on_log=lambda record: (entered.set(), flowing.wait()))
    bootstrap(**tracker.worker_args())
    log_tracker("late")
    entered.wait(PATIENCE)
    tracker._stop("by the test", hurry=True)
    with contextlib.ExitStack() as files:
        for _ in range(40):  # One of these takes the number of the tracker's descriptor.
            files.enter_context(open(lab.folder / "mine", "a"))
        flowing.set()
        eventually(lambda: "late" in (lab.folder / "log").read_text())
    assert (lab.folder / "mine").read_text() == ""
