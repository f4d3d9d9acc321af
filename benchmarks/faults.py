"""How long it takes to notice things, with default settings. The peers hang in these cases, so there is no ratio.

python -m benchmarks.faults CASE
"""

import json
import os
import signal
import subprocess
import sys
import time

TRACKER = (sys.executable, "-m", "tracker")
_WORKER = """
import os, time, worker
group = worker.bootstrap()
time.sleep(0.5)
worker.log_tracker(f"pid {os.getpid()} {time.monotonic()}")
time.sleep(600)
"""
WORKER = (sys.executable, "-c", _WORKER)


class Process(subprocess.Popen[str]):
    def __init__(self, *command: str) -> None:
        super().__init__(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def until(self, words: str) -> list[str]:
        return next(line for line in self.stdout if words in line).split()


def _served() -> Process:
    os.environ["TRACKER_ADDRESS_FILE"] = "address"
    tracker = Process(*TRACKER, "serve", "-n1", "--host=127.0.0.1", "--address-file=address")
    subprocess.Popen(WORKER)
    return tracker


def _named(tracker: Process, number: int) -> float:
    os.kill(int(tracker.until("] pid ")[-2]), number)
    started = time.monotonic()
    tracker.until("First failure: rank 0")
    return time.monotonic() - started


def line() -> float:
    sent = float(_served().until("] pid ")[-1])
    return time.monotonic() - sent


def killed() -> float:
    return _named(_served(), signal.SIGKILL)


def frozen() -> float:
    return _named(_served(), signal.SIGSTOP)


def killed_under_run() -> float:
    return _named(Process(*TRACKER, "run", *WORKER), signal.SIGKILL)


def _takeover(number: int) -> float:
    """From the leader's end until a worker's next barrier returns."""
    client, peer = "http://127.0.0.1:23790", "http://127.0.0.1:23800"
    urls = f"--listen-client-urls={client}", f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}"
    etcd = Process("etcd", *urls)
    etcd.until("client requests")
    trackers = []
    for port in (23810, 23820):
        trackers.append(
            Process(
                *TRACKER, "serve", "-n1", "--host=127.0.0.1", f"--port={port}", "--state=etcd://127.0.0.1:23790/job"
            )
        )
        trackers[-1].until(str(port))
    import worker

    group = worker.bootstrap("127.0.0.1:23810,127.0.0.1:23820")
    trackers[0].send_signal(number)
    started = time.monotonic()
    group.barrier()
    return time.monotonic() - started


def leader_killed() -> float:
    return _takeover(signal.SIGKILL)


def leader_frozen() -> float:
    return _takeover(signal.SIGSTOP)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (line, killed, frozen, killed_under_run, leader_killed, leader_frozen)}
    print(json.dumps({"seconds": cases[sys.argv[1]]()}), flush=True)
    os._exit(0)  # measure.py ends this process group.
