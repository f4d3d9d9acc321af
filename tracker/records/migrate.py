"""All that is known of the earlier forms of a record's events. The rest of the tracker sees only today's.

A record is never rewritten, and a tracker that resumes a job appends to an earlier release's. So an event is upgraded
each time that it is read, and by its own shape: only a `started` event says its format.
"""

from typing import Any

from worker._common import secrets

FORMAT = 2
Event = dict[str, Any]


class TooNew(ValueError):
    """Its text follows the record's name."""


def upgrade(event: Event) -> Event:
    """The event in today's format. Raises TooNew; or TypeError, LookupError or AttributeError if it is damaged."""
    if event.get("format", FORMAT) > FORMAT:
        raise TooNew(f"has format {event['format']}, which is newer than this tracker's {FORMAT}; upgrade it")
    for name, step in STEPS:
        if event["event"] == name:
            event = event | step(event)
    return event


def _hide_command(started: Event) -> Event:
    """0716cd0 stored the command as it was typed. Its format is 1, like that of the release that began to hide it."""
    return {"command": secrets.hide(started["command"])[0]} if started["format"] < 2 else {}


def _name_no_logs(started: Event) -> Event:
    """0716cd0 did not say where the lines went."""
    return {} if "log_file" in started else {"log_file": None, "log_dir": None, "log_starts": {}}


def _count_against_host(failure: Event) -> Event:
    """0716cd0 held every failure against its host."""
    return {} if "counts_against_host" in failure else {"counts_against_host": failure.get("kind") != "preempted"}


def _read_outcome(ended: Event) -> Event:
    """0716cd0 wrote no outcome, so only its words tell a job that was stopped from one that failed."""
    if "outcome" in ended:
        return {}
    was_stopped = ended["phase"] == "failed" and " was stopped " in ended["text"]
    return {"outcome": "stopped" if was_stopped else ended["phase"]}


STEPS = [
    ("started", _hide_command),
    ("started", _name_no_logs),
    ("failure", _count_against_host),
    ("ended", _read_outcome),
]
"""Each has the event that it applies to, and returns the keys that it changes."""
