"""--tty: one rank writes to a terminal of its own, which the launcher mirrors. It reads the launcher's stdin."""

import contextlib
import fcntl
import os
import select
import termios
from collections.abc import Iterator

from worker._common import console
from worker._common.output import write_bytes
from worker._common.threads import Background

_STDIN, _STDOUT = 0, 1
_RESIZE_SECONDS = 0.5


def open_mirrored() -> tuple[int, int]:
    """Like `os.pipe`, but the end for writing is a terminal, and all that is written is also shown."""
    master, slave = os.openpty()
    modes = termios.tcgetattr(slave)
    modes[1] &= ~termios.OPOST  # The real terminal will add the carriage returns.
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    _copy_size(master)
    reader, writer = os.pipe()
    Background("terminal", lambda: _mirror(master, writer), console.report_crash).start()
    return reader, slave


@contextlib.contextmanager
def restoring_modes() -> Iterator[None]:
    """A debugger that is killed at its prompt leaves the terminal without echo."""
    modes = termios.tcgetattr(_STDIN) if os.isatty(_STDIN) else None
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            if modes and modes != termios.tcgetattr(_STDIN):
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)


def _mirror(master: int, copy: int) -> None:
    readable = select.poll()
    readable.register(master, select.POLLIN)
    with contextlib.suppress(OSError):  # Linux ends a terminal with an error.
        while True:
            _copy_size(master)
            if readable.poll(1000 * _RESIZE_SECONDS):
                if not (data := os.read(master, 65536)):
                    break
                with contextlib.suppress(OSError):
                    write_bytes(_STDOUT, data)
                write_bytes(copy, data)
    os.close(master)
    os.close(copy)


def _copy_size(master: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(master, termios.TIOCSWINSZ, fcntl.ioctl(_STDOUT, termios.TIOCGWINSZ, bytes(8)))
