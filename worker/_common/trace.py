"""TRACKER_DEBUG and TRACKER_SLOW_MS."""

from worker._common.console import say
from worker._common.settings import settings


def trace(topic: str, item: str, text: str = "") -> None:
    items = settings.debug.get(topic)
    if items is not None and (not items or item in items):
        say(f"{topic}[{item}] {text}")


def if_slow(step: str, seconds: float) -> None:
    if 0 < settings.slow_ms < seconds * 1000:
        say(f"slow: {step} took {seconds * 1000:,.0f} ms")
