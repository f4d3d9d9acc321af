"""Jobs that run, but train wrongly. A check that is in doubt says nothing.

The checks of one machine's cores and GPUs are in tracker/agent/training.
"""
