"""What --ssh asks of the system's ssh, and of the shell at its far end."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence

from tracker_proto.installs import Install
from worker._common import install
from worker._common.hostfile import Host
from worker._common.settings import settings

UNREACHABLE = 255
LOGGED_IN = "tracker-has-logged-in"
"""The far shell prints it at once, perhaps after a start-up file's unfinished line."""
STARTING = "tracker-starts-from="
"""Then it prints this, and the program that it is about to run."""
STARTED = "tracker-has-started"
"""A far launcher prints it first, unless it is too old to understand its command line."""

_SHELL = f"""sh -c 'echo {LOGGED_IN}; IFS= read -r line; eval "$line"'"""
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=10",
    "IgnoreUnknown=*",  # An ssh that is too old for the next one has no RemoteCommand to turn off.
    "RemoteCommand=none",
)
# Python needs these to start and to find us, so they cannot wait for the order.
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")
_HOMES = ("PYTHONHOME", "PYTHONUSERBASE")


def client() -> list[str]:
    """Raises ValueError."""
    words = shlex.split(settings.ssh)
    if not shutil.which(words[0]):
        raise ValueError(f"--ssh needs the program {words[0]!r}; install it, or set TRACKER_SSH")
    return words


def command(client: Sequence[str], host: Host) -> list[str]:
    options = [word for option in _OPTIONS for word in ("-o", option)]
    return [*client, "-T", *options, *(["-p", str(host.port)] if host.port else []), "--", host.login, _SHELL]


def start_line() -> str:
    """Runs our own Python if the far host has it, and otherwise the `tracker` on that host's PATH.

    `python -m` imports from the current folder, so it must not start in a home that may hold a `types.py`.
    """
    known = {name: value for name, value in os.environ.items() if value and "\n" not in value}
    exports = [f"export {name}={shlex.quote(known[name])}" for name in _HOMES if name in known]
    for name in filter(known.get, _SEARCH_PATHS):
        folders = os.pathsep.join(os.path.abspath(folder) for folder in known[name].split(os.pathsep))
        exports.append(f'export {name}={shlex.quote(folders)}"${{{name}:+:${name}}}"')
    python, folder = shlex.quote(sys.executable), shlex.quote(os.path.dirname(sys.executable))
    run = f"run --from-stdin --started-by {install.with_origin().encode().hex()}"
    ours = "; ".join([*exports, f"cd {folder}", f"echo {STARTING}{python}", f"exec {python} -m cluster_tracker {run}"])
    return f'if test -x {python}; then {ours}; fi; echo "{STARTING}$(command -v tracker)"; exec tracker {run}'


def earlier_install(program: str) -> Install:
    """That of a far program which has not understood `start_line`. pip puts `tracker` beside its Python."""
    python = program if program == sys.executable else os.path.join(os.path.dirname(program), "python")
    return Install(path=f"the packages of {program}", python=python)


def was_turned_away(last_words: Sequence[str]) -> bool:
    """Whether an sshd hung up before its greeting, as a busy one does. A jump host's own failure to connect differs."""
    said = " ".join(last_words)
    return "_exchange_identification" in said and "open failed" not in said
