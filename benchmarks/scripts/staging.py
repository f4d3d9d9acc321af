"""How the faulty scripts say what they play, and are told to go on. It knows nothing of the tracker.

A script takes words of the form CASE:RANK, and plays them in order. A line that a report should name ends with a
comment that marks it. A rank that is stuck goes on at SIGUSR1, so that one job can play many cases.
"""

import contextlib
import os
import signal
import sys
import time

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LONG = float(os.environ.get("LONG_SECONDS", 8))
"""How long a healthy case lasts."""
CASES = [(name, int(rank)) for name, rank in (word.split(":") for word in sys.argv[1:])]


class Released(BaseException):
    """It is no Exception, so that no library takes it for a failure of its own."""


def say(text):
    os.write(1, f"{text}\n".encode())


def begin(name):
    say(f"begins {name} {os.getpid()} {time.time()}")


def end(name):
    say(f"ends {name}")


@contextlib.contextmanager
def fault(name):
    with contextlib.suppress(Released):
        begin(name)
        yield


def long_while():
    """Yields again and again, for as long as a healthy case lasts."""
    deadline = time.monotonic() + LONG
    while time.monotonic() < deadline:
        yield


def play(functions, step):
    """Runs a few healthy steps before each case, and one after it."""
    for _ in range(8):  # So that the job is past anything that could be its set-up.
        step()
    for name, culprit in CASES:
        for _ in range(3):
            step()
            time.sleep(0.1)
        functions[name](culprit)
        step()
        if RANK == 0:
            end(name)


def _release(*ignored):
    raise Released


signal.signal(signal.SIGUSR1, _release)
