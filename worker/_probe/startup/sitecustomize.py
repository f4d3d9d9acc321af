"""Starts the probe, and then gives way to the user's own sitecustomize, if there is one.

Every Python that a child starts reads this file, however old it is. So it has no functions, and no new syntax.
"""

import os
import sys

_folder, _parked = os.path.dirname(__file__), os.environ.pop("TRACKER_PARKED", "")
sys.path[:] = [entry for entry in sys.path if entry != _folder]
sys.path_importer_cache.pop(_folder, None)

if sys.version_info >= (3, 10) and os.environ.get("TRACKER_AGENT"):
    try:
        # The probe is loaded under a name of its own, so that the script's sys.path and `worker` are left alone.
        _package = sys.modules["_tracker_probe"] = type(sys)("_tracker_probe")
        _package.__path__ = [os.path.dirname(_folder)]
        __import__("_tracker_probe.reporter").reporter.start(is_parked=bool(_parked))
    except Exception:  # The agent then falls back on /proc and py-spy.
        pass

# With no other, this raises the ImportError that `site` expects, and ignores.
_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
finally:
    sys.modules.setdefault(__name__, _ours)
    if _parked:
        try:
            sys.modules["_tracker_probe.reporter"].park(int(_parked))
        except BaseException:  # Whatever has gone wrong, the script must not run.
            os._exit(1)
