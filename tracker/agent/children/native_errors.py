"""What native code has printed of its errors. So much follows these lines that a rank's last ones often lack them."""

from worker._common.tracebacks import ASSERTION_MARK, KernelAssertion, kernel_assertion

_ABORT_MARK = "  what():  "
_ABORT_LINES = 8


class NativeErrors:
    def __init__(self) -> None:
        self.abort: list[str] = []
        """The line in which C++ has said why it ends the process, and the next few."""
        self.assertion: KernelAssertion | None = None
        """The first that has failed on a GPU. The process can do nothing more there."""

    def read(self, lines: list[str]) -> list[str]:
        """Takes lines of stderr. Returns them without the copies of an assertion, which each failing thread prints."""
        text = "".join(lines)
        if _ABORT_MARK in text and (starts := [index for index, line in enumerate(lines) if _ABORT_MARK in line]):
            self.abort = lines[starts[-1] :][:_ABORT_LINES]
        elif self.abort:
            self.abort += lines[: _ABORT_LINES - len(self.abort)]
        return [line for line in lines if not self._is_copy(line)] if ASSERTION_MARK in text else lines

    def _is_copy(self, line: str) -> bool:
        found, earlier = kernel_assertion(line), self.assertion
        self.assertion = earlier or found
        return found is not None and found == earlier
