"""Who is to be told of what: the flags, checked before the job starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tracker.options import Options
from tracker.telling.notify import receivers
from tracker.telling.notify.receivers import Receiver
from tracker_proto import limits
from worker._common.settings import settings

USUAL_EVENTS = ("failure", "stall", "moving", "straggler", "slowdown", "warning", "excluded", "ended")
EVENTS = (
    *USUAL_EVENTS,
    *("waiting", "recovered"),
    *("held", "debug", "released"),
    *("started", "formed", "restarting", "slowdown_over", "readmitted", "unhealthy", "requeued", "left", "lost"),
)
_AROUND_A_URL = " \t\r\n\ufeff,;'\""
_BETWEEN_URLS = re.compile(r"""[\s,;](?=['"]?[a-z][a-z0-9+.-]*://)""", re.IGNORECASE)


@dataclass(frozen=True)
class Subscription:
    receivers: Sequence[Receiver]
    events: frozenset[str]
    secrets: Sequence[str] = field(repr=False)

    @classmethod
    def of(cls, options: Options) -> "Subscription":
        """Raises ValueError."""
        source = "--notify" if options.notify else "TRACKER_NOTIFY"
        given = options.notify or settings.notify or ()
        urls = _urls([given] if isinstance(given, str) else given)
        if len(urls) > limits.NOTIFIED_URLS:
            raise ValueError(f"{source} takes {limits.NOTIFIED_URLS} URLs at most, not {len(urls):,}")
        names = [f"{source} URL {number}" for number in range(1, len(urls) + 1)] if urls[1:] else [f"the {source} URL"]
        told = list(map(receivers.for_url, urls, names))
        if options.notify_command is not None:
            told.append(receivers.Command(options.notify_command))
        if not told:
            raise ValueError("There is nobody to notify; give --notify or --notify-command, or set TRACKER_NOTIFY")
        return cls(told, _events(options.notify_on), urls)


def _urls(given: Sequence[str]) -> list[str]:
    """Some of Apprise's URLs hold commas, so a comma separates two only where a scheme follows it."""
    pieces = (piece for text in given for piece in _BETWEEN_URLS.split(text.strip(_AROUND_A_URL)))
    return list(dict.fromkeys(piece.strip(_AROUND_A_URL) for piece in pieces))


def _events(given: str | Sequence[str] | None) -> frozenset[str]:
    listed = USUAL_EVENTS if given is None else [given] if isinstance(given, str) else given
    names = {name for text in listed for name in re.findall(r"[^\s,;]+", text.lower().replace("-", "_"))}
    if (unknown := names - {*EVENTS, "all"}) or not names:
        problem = f"knows no event {min(unknown)[:40]!r}" if unknown else "is empty"
        raise ValueError(f"--notify-on {problem}; give all, or some of {', '.join(EVENTS)}")
    if "ended" in names:  # A job whose tracker is lost will never be heard to end.
        names.add("lost")
    return frozenset(EVENTS if "all" in names else names)
