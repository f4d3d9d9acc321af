"""Times for people, in the local zone."""

import time


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def dated(verdict: str, seconds: float | None = None) -> str:
    """The time ends the first line, which so still starts as scripts expect."""
    first, newline, rest = verdict.partition("\n")
    return f"{first} [{date(seconds or time.time())}]{newline}{rest}"


def zone(*times: float) -> str:
    """The zone of the dates at these times, as in `CET (UTC+01:00)`. It has two names if the clocks have changed."""
    return ", then ".join(dict.fromkeys(_zone_of(time.localtime(seconds)) for seconds in times))


def _zone_of(local: time.struct_time) -> str:
    offset = time.strftime("%z", local)
    from_utc = f"UTC{offset[:3]}:{offset[3:5]}" if local.tm_gmtoff else "UTC"
    return f"{local.tm_zone} ({from_utc})" if local.tm_zone.isalpha() and local.tm_zone != from_utc else from_utc
