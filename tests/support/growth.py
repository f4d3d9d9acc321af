"""Measures work in a way that a busy machine does not change."""

import sys


def steps(work):
    """How many lines of Python `work` runs."""
    taken = 0

    def count(frame, event, argument):
        nonlocal taken
        taken += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return taken
