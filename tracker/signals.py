"""The signals that end a command."""

import signal
from collections.abc import Callable
from types import FrameType
from typing import NoReturn


class Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] + ([] if under_nohup else [signal.SIGHUP])


def on_ending_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    for number in ending_signals():
        signal.signal(number, handler)


def raise_signalled(number: int, frame: FrameType | None) -> NoReturn:
    raise Signalled(number)
