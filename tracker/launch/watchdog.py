"""Ends the children's process groups if the launcher dies, even of SIGKILL."""

import contextlib
import subprocess
from collections.abc import Iterable

# The pipe closes when the launcher goes, however it goes. A shell starts a hundred times faster than Python.
_SCRIPT = """
trap '' HUP INT TERM
while read -r verb more; do
    [ "$verb" = only ] && groups=
    groups="$groups $more"
done
[ -z "${groups# }" ] || kill -s KILL -- $groups
"""


class Watchdog:
    def __init__(self) -> None:
        quiet = subprocess.DEVNULL
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
            env={},
        )

    def add(self, group: int) -> None:
        self._tell("also", [group])

    def keep_only(self, groups: Iterable[int]) -> None:
        """The id of a group that has ended may be given to a stranger."""
        self._tell("only", groups)

    def close(self) -> None:
        self._shell.communicate()

    def _tell(self, verb: str, groups: Iterable[int]) -> None:
        assert self._shell.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._shell.stdin.write(f"{' '.join([verb, *(f'-{group}' for group in groups)])}\n".encode())
            self._shell.stdin.flush()
