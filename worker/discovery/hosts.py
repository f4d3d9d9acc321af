"""TRACKER_HOSTS lists the workers' hosts. The tracker is on the first."""

from worker._settings import settings
from worker.discovery import hostlist
from worker.discovery.found import Discovery, on_first_host, reading


def find() -> Discovery | None:
    if not (text := settings.hosts):
        return None
    with reading("TRACKER_HOSTS"):
        hosts = hostlist.expand(text)
        return on_first_host("TRACKER_HOSTS", hosts[0], hosts)
