"""The signals that end a command, and those that must not."""

import signal
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

CHECKPOINT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""Schedulers send these to every process of a job, to ask for a checkpoint."""
_KEYSTROKE_SECONDS, _ECHO_SECONDS = 0.1, 2.0


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT] + ([] if under_nohup else [signal.SIGHUP])


def is_echo(number: int, gap: float, is_under_slurm: bool) -> bool:
    """Whether an ending signal that follows another, `gap` seconds later, only repeats it and does not mean "hurry".

    `timeout` signals a command and then its group. Slurm sends SIGTERM twice at a time limit and on preemption. SIGHUP
    comes from both the shell and the terminal, and only means that nobody is there any more.
    """
    if number == signal.SIGTERM:
        return is_under_slurm or gap < _ECHO_SECONDS
    return number == signal.SIGHUP or gap < _KEYSTROKE_SECONDS


def on_ending_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    for number in ending_signals():
        signal.signal(number, handler)


def raise_signalled(number: int, frame: FrameType | None) -> NoReturn:
    raise Signalled(number)


def ignore_checkpoint_signals() -> None:
    for number in CHECKPOINT_SIGNALS:
        signal.signal(number, lambda number, frame: None)  # Children would inherit SIG_IGN.
