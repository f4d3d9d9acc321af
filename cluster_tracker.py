"""Starts the `tracker` command. It has a name that no user's module has, which `tracker` and `worker` are not.

PYTHONPATH is meant for the user's script, and often leads to its folder. That may hold a `worker.py` or a `random.py`.
"""

import gc
import os
import sys
from importlib import machinery

_OWN_PACKAGES = ("worker", "tracker")
_YOUNG_OBJECTS = 200_000
_INTERRUPTED = 130


def main() -> None:
    gc.set_threshold(_YOUNG_OBJECTS)  # Imports make no garbage, and by default a tenth of the start goes to seeking it.
    try:
        sys.path.sort(key=_precedence)
        for name in _OWN_PACKAGES:
            if name not in sys.modules:
                _import_own(name)
        from tracker import cli

        cli.main()
    except KeyboardInterrupt:  # It has come before the command could act on it.
        os._exit(_INTERRUPTED)


def _precedence(entry: str) -> int:
    """The standard library comes first and the current folder last. PYTHONPATH may still bring a newer grpcio."""
    if os.path.dirname(os.__file__) in (entry, os.path.dirname(entry)) and not entry.endswith("-packages"):
        return 0
    return 2 if os.path.isdir(entry or ".") and os.path.samefile(entry or ".", ".") else 1


def _import_own(name: str) -> None:
    from importlib import util  # It loads modules whose names a user's may have.

    spec = machinery.PathFinder.find_spec(name, [os.path.dirname(os.path.abspath(__file__))])
    assert spec and spec.loader, f"{name} is not installed beside {__file__}"
    sys.modules[name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    main()
