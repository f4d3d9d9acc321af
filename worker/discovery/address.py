"""One address or several candidates, by argument or by TRACKER_ADDRESS."""

from tracker_proto.addresses import parse_addresses
from worker._settings import settings
from worker.discovery.found import Discovery, candidates, reading


def find() -> Discovery | None:
    text = settings.address
    return parse(text, "TRACKER_ADDRESS") if text else None


def parse(text: str, source: str) -> Discovery:
    with reading(source):
        return candidates(source, parse_addresses(text))
