"""Times and rates for people. Dates are in the local zone."""

import time


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def duration(seconds: float) -> str:
    for size, unit, part, small in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} {seconds % size // part:.0f} {small}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{max(seconds, 0):.1f} s"


def rate_text(per_second: float, unit: str) -> str:
    if 0 < per_second < 0.1:
        return f"{duration(1 / per_second)} a {unit}"
    return f"{per_second:,.0f} {unit}s a second" if per_second >= 100 else f"{per_second:.3g} {unit}s a second"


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
