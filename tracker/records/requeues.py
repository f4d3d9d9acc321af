"""A job that Slurm has requeued has one record for all its runs. This makes one story of them."""

from collections.abc import Iterator, Sequence

from tracker.records.events import Event


def as_one_job(events: Sequence[Event]) -> Iterator[Event]:
    """Each run counts its generations from 0. Here they are counted on, so that no two have the same number."""
    offset, latest, run = 0, -1, events[0].get("run")
    for event in events:
        if event["event"] == "started" and event.get("run") != run:
            offset, run = latest + 1, event.get("run")
        latest = event["generation"] + offset
        yield {**event, "generation": latest} if offset else event
