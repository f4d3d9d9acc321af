"""What each member of a crowd does once the group has formed. Each function returns the member's own figure."""

import time
from collections.abc import Callable
from typing import Any

PADDING = "x" * 86


def nothing(member: Any, amount: int) -> None:
    pass


def barriers(member: Any, times: int) -> float:
    return _repeat(member.barrier, times)


def gets(member: Any, times: int) -> float:
    member.set()
    assert member.get() == b"value"
    return _repeat(member.get, times)


def lines(member: Any, count: int) -> float:
    texts, send = [f"#{member.rank:03} {number:08} {PADDING}" for number in range(count)], member.log
    started = time.perf_counter()
    for text in texts:
        send(text)
    return (time.perf_counter() - started) / count


def endless_lines(member: Any, count: int) -> None:
    for number in range(count):
        member.log(f"#{member.rank:03} {number:08} {PADDING}")


def _repeat(action: Callable[[], object], times: int) -> float:
    action()
    started = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - started) / times
