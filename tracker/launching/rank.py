"""The script that each rank of `tracker.launch` runs. It finds the call in its launcher's folder, and answers there.

The call's first line is JSON, which any Python can read, and says whose Python the pickles after it are for.
"""

import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VARIABLE = "TRACKER_CALL"


def describe_python() -> "dict[str, Any]":
    kind = "Python" if sys.implementation.name == "cpython" else sys.implementation.name
    version = f"{kind} {sys.version_info.major}.{sys.version_info.minor}"
    return {"version": version, "program": sys.executable, "path": [os.path.abspath(entry) for entry in sys.path]}


def main() -> None:
    path, rank, pid = os.environ.pop(VARIABLE), int(os.environ["RANK"]), os.getpid()
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    with open(path, "rb") as file:
        own, callers = describe_python(), json.loads(file.readline())
        if own["version"] != callers["version"]:
            raise RuntimeError(
                f"this rank has {own['version']} ({own['program']}), and the caller has {callers['version']} "
                f"({callers['program']}). A function travels only to its own version; install that on this host"
            )
        # We come before the user's modules for our own imports, and behind them for the function's.
        sys.path[:] = dict.fromkeys(own["path"] + callers["path"])
        from tracker.launching import pickling
        from tracker.launching.parcels import Kind, file_name

        sys.path[:] = dict.fromkeys(callers["path"] + own["path"])
        returned = os.path.join(os.path.dirname(path), file_name(Kind.RETURNED, rank))
        raised = os.path.join(os.path.dirname(path), file_name(Kind.RAISED, rank))
        classes: list[type] = []
        try:
            call, classes = pickling.load_call(file)
            result = call.function(*call.args, **call.kwargs)
        except BaseException as error:
            if os.getpid() != pid:  # A process that the function has forked does not answer for the rank.
                raise
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                _leave(raised, pickling.dump_error, error, classes)
                raise
            result = None
    # The work is done, and a restart would only end in the same way. So the rank finishes, and the caller raises.
    if os.getpid() == pid and (trouble := _leave(returned, pickling.dump_result, result, classes)):
        _leave(raised, pickling.dump_error, trouble, classes)


def _leave(path: str, dump: "Callable[..., None]", value: object, classes: "list[type]") -> "Exception | None":
    """The file is whole or not there. Returns what has kept it from being written."""
    try:
        with open(f"{path}.draft", "wb") as file:
            dump(value, file, classes)
        os.replace(f"{path}.draft", path)
    except Exception as error:
        if os.path.exists(f"{path}.draft"):
            os.unlink(f"{path}.draft")
        return error
    return None


if __name__ == "__main__":
    main()
