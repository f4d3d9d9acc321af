"""Times for people, in the local zone."""

import time


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def dated(verdict: str, seconds: float | None = None) -> str:
    """The time ends the first line, which so still starts as scripts expect."""
    first, newline, rest = verdict.partition("\n")
    return f"{first} [{date(seconds or time.time())}]{newline}{rest}"
