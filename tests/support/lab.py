"""Real processes for a test. Their output goes to files, and they end with the test."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tracker.status_json import as_json
from tracker_proto.v1 import tracker_pb2 as pb
from worker import bootstrap
from worker._client.dial import dial_within
from worker._client.target import Target
from worker._common import address_file

ROOT = Path(__file__).parents[2]
TRACKER = str(Path(sys.executable).with_name("tracker"))
HOST = socket.gethostname()
PATIENCE = 60

_PRELUDE = """\
import os, signal, sys, time
import worker
from worker import bootstrap, flush_logs, log_tracker
def until(name):
    while not os.path.exists(name): time.sleep(0.02)
"""
HELLO = "with bootstrap() as group: log_tracker(f'ack:{group.rank}')"
# Put before a script, it makes the worker say that it waits for the tracker without first waiting two seconds.
PROMPTLY = "import worker._client.session; worker._client.session._FIRST_REPORT = 0.1\n"
IDLE = """
with bootstrap() as group:
    print("rank", group.rank, flush=True)
    while not os.path.exists("go"):
        group.check()
        time.sleep(0.02)
"""


def eventually(condition, what="the condition", seconds=None):
    deadline = time.monotonic() + (seconds or PATIENCE)
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """Below the range from which the system gives out ports, and apart from the other test processes'."""
    block = 10_000 + os.getpid() % 190 * 100
    for _ in range(100):
        free_port.count = getattr(free_port, "count", 0) + 1
        with contextlib.suppress(OSError), socket.create_server(("", block + free_port.count % 100)) as probe:
            return probe.getsockname()[1]
    raise AssertionError("no free port")


def in_threads(count, work):
    """Each call on a thread of its own, since a thread is one worker."""
    pools = [ThreadPoolExecutor(1) for _ in range(count)]
    futures = [pool.submit(work, index) for index, pool in enumerate(pools)]
    for pool in pools:
        pool.shutdown(wait=False)
    return futures


def form(tracker, count, each=lambda index: {}):
    """The groups of `count` workers in this process, in the order of their index."""
    joining = in_threads(count, lambda index: bootstrap(**{**tracker.worker_args(), **each(index)}))
    return [future.result(PATIENCE) for future in joining]


def together(groups, work):
    return [future.result(PATIENCE) for future in in_threads(len(groups), lambda index: work(groups[index]))]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _tagged(text):
    return [(int(rank), line) for rank, line in re.findall(r"^\S+ \[rank (\d+) (?:\(\S+\) )?\S+\] (.*)$", text, re.M)]


class Process:
    def __init__(self, command, stem, env, **options):
        self.command = [str(word) for word in command]
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with open(self._out, "wb") as out, open(self._err, "wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": stem.parent, **options}
            self.popen = subprocess.Popen(self.command, env=env, start_new_session=True, **options)
        self.pid = self.popen.pid

    def __repr__(self):
        return f"{self.command}\n--- stdout\n{self.out[-3000:]}\n--- stderr\n{self.err[-5000:]}"

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        """Without the times that verdicts carry."""
        return re.sub(r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\]$", "", self.dated_err, flags=re.M)

    @property
    def dated_err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    @property
    def messages(self):
        """(rank, message) for each line that the ranks have put on stdout."""
        return _tagged(self.out)

    @property
    def complaints(self):
        """The same for stderr."""
        return _tagged(self.dated_err)

    def expect(self, pattern, seconds=None):
        def look():
            running, found = self.running, re.search(pattern, self.out + self.err, re.M)
            assert found or running, f"ended without printing {pattern!r}"
            return found

        return eventually(look, repr(pattern), seconds)

    def wait(self, seconds=None):
        return self.popen.wait(seconds or PATIENCE)

    def ends(self, status=0, seconds=None):
        assert self.wait(seconds) == status
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.address_file = folder / "address"
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            if process.running:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for descendant in psutil.Process(process.pid).children(recursive=True):
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(descendant.pid, signal.SIGKILL)
                process.kill()
            print(process)  # pytest shows it if the test has failed.

    @property
    def published(self):
        return address_file.read(str(self.address_file))

    @property
    def port(self):
        return self.published.addresses[0].port

    def start(self, *command, env=None, prefix=(), **options):
        merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        stem = self.folder / f"process{len(self._processes)}"
        self._processes.append(Process([*prefix, *command], stem, merged, **options))
        return self._processes[-1]

    def tracker(self, *arguments, **options):
        return self.start(TRACKER, *arguments, **options)

    def serve(self, size, *flags, host="127.0.0.1", **options):
        where = ["--host", host] if host else []
        process = self.tracker("serve", "-n", size, *where, "--address-file", self.address_file, *flags, **options)
        process.expect("^export |has already|standing by")
        return process

    def script(self, code):
        path = self.folder / f"script{abs(hash(code))}.py"
        if not path.exists():
            path.write_text(_PRELUDE + textwrap.dedent(code))
        return path

    def python(self, code, **options):
        return self.start(sys.executable, self.script(code), **options)

    def worker(self, code=HELLO, task=None, env=None, **options):
        env = {"TRACKER_ADDRESS_FILE": self.address_file, "TRACKER_TASK_ID": task, **(env or {})}
        return self.python(code, env=env, **options)

    def workers(self, count, code=HELLO, **options):
        """Worker n gets rank n."""
        return [self.worker(code, task, **options) for task in range(count)]

    def idle_group(self, count, **options):
        workers = self.workers(count, IDLE, **options)
        for one in workers:
            one.expect("^rank ")
        return workers

    def run(self, count, code, *flags, **options):
        return self.tracker("run", "-n", count, *flags, "--", sys.executable, self.script(code), **options)

    def plain(self, code, name="train.py"):
        """A script that has never heard of us."""
        (self.folder / name).write_text(textwrap.dedent(code))
        return self.folder / name

    def run_plain(self, count, code, *flags, **options):
        """Hosts, with the address file that `ask` reads."""
        where = "--serve", "--host", "127.0.0.1", "--address-file", self.address_file
        return self.tracker("run", "-n", count, *where, *flags, "--", sys.executable, self.plain(code), **options)

    def ask(self, *arguments, **options):
        return self.tracker(*arguments, "--address-file", self.address_file, **options)

    def json(self, *arguments, **options):
        return json.loads(self.tracker(*arguments, "--json", **options).ends().out)

    def status(self, **options):
        """What `tracker status --json` prints. Tests poll it, so a process is started only if options ask for one."""
        if options:
            return json.loads(self.ask("status", "--json", **options).ends().out)
        target = Target(None, str(self.address_file), accept_ended=True)
        with contextlib.closing(dial_within(PATIENCE, target)) as connection:
            pages = connection.pages("Status", pb.StatusRequest(), pb.JobStatus, PATIENCE)
            return as_json(pb.JobStatus.FromString(b"".join(page.SerializeToString() for page in pages)))

    def await_joined(self, count, **options):
        eventually(lambda: self.status(**options)["joined"] == count, f"{count} to have joined")

    def await_file(self, name):
        eventually((self.folder / name).exists, f"the file {name}")

    def touch(self, name="go"):
        (self.folder / name).touch()


@contextlib.contextmanager
def full_pipe():
    """The end for writing of a pipe that has no room, and that nothing reads."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"x" * 4096)
    os.set_blocking(writer, True)
    try:
        yield writer
    finally:
        os.close(writer)
        os.close(reader)
