"""Starts the probe, and then gives way to the user's own sitecustomize, if there is one.

Every Python that a child starts reads this file, however old it is. So it has no functions, and no new syntax.
"""

import os
import sys

_folder, _parked = os.path.dirname(__file__), os.environ.pop("TRACKER_PARKED", "")
sys.path[:] = [entry for entry in sys.path if entry != _folder]
sys.path_importer_cache.pop(_folder, None)

if sys.version_info >= (3, 10) and os.environ.get("TRACKER_AGENT"):
    _path, _modules, _finders = sys.path[:], set(sys.modules), set(sys.path_importer_cache)
    try:
        try:
            # PYTHONPATH comes before the standard library, and may hold a `select.py` of the user's.
            _standard = os.path.dirname(os.__file__)
            del sys.path[: _path.index(_standard) if _standard in _path else 0]
            # The probe is loaded under a name of its own, so that the script's `worker` is left alone.
            _package = sys.modules["_tracker_probe"] = type(sys)("_tracker_probe")
            _package.__path__ = [os.path.dirname(_folder)]
            _start = __import__("_tracker_probe.reporter").reporter.load(_parked)
        finally:
            # The probe keeps its modules to itself. The script imports its own, as it would have.
            sys.path[:] = _path
            for _name in set(sys.modules) - _modules:
                del sys.modules[_name]
            for _name in set(sys.path_importer_cache) - _finders:
                del sys.path_importer_cache[_name]
        if _start:
            _start()
    except BaseException as _error:
        if _parked:  # Whatever has gone wrong, the script must not run.
            os._exit(1)
        if not isinstance(_error, Exception):  # After any other, the launcher falls back on /proc and py-spy.
            raise

# With no other, this raises the ImportError that `site` expects, and ignores.
_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
finally:
    sys.modules.setdefault(__name__, _ours)
