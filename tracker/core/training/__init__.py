"""Jobs that run, but train wrongly. Each check is a file with a `check` that gives a warning or None.

The checks of one machine's cores and GPUs are in tracker/agent/training. A check that is in doubt says nothing.
"""
