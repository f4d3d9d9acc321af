"""The errors that this machine's network ports have counted."""

import glob
from collections.abc import Iterator
from pathlib import Path

from tracker.agent.machine.gauge import Gauge
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.files import read_or_empty
from worker._common.text import count

_CLASSES = Path("/sys/class")
_GAP = 10.0
_DROPS, _ERRORS = "drops", "errors"
_COUNTERS = {
    "infiniband/*/ports/*/counters/link_downed": _DROPS,
    "infiniband/*/ports/*/counters/symbol_error": _ERRORS,
    "infiniband/*/ports/*/counters/port_rcv_errors": _ERRORS,
    "net/*/carrier_down_count": _DROPS,
    "net/*/statistics/rx_crc_errors": _ERRORS,
}
_NOTABLE = {_DROPS: 1, _ERRORS: 100}  # A healthy link damages a packet now and then.


class LinkWatch:
    def __init__(self, host: str) -> None:
        self.errors = 0
        """In this generation."""
        self._host = host
        self._files: list[tuple[str, str, str]] | None = None
        self._first: dict[tuple[str, str], int] = {}
        self._gauge = Gauge(self._count, _GAP)  # A port's firmware answers these.

    def read(self, now: float) -> Iterator[pb.Warning]:
        if not (counts := self._gauge.poll(now)):
            return
        rises = {key: max(number - self._first.setdefault(key, number), 0) for key, number in counts.items()}
        self.errors = sum(rises.values())
        for (port, what), rise in rises.items():
            if rise >= _NOTABLE[what]:
                how = f"gone down {count(rise, 'time')}" if what == _DROPS else f"had {count(rise, 'error')}"
                text = (
                    f"the link {port} on {self._host} has {how} since the group formed; check its cable and its switch"
                )
                yield pb.Warning(kind=WarningKind.LINK, subject=port, text=text)

    def _count(self) -> dict[tuple[str, str], int]:
        if self._files is None:
            self._files = list(_find_counters())
        counts: dict[tuple[str, str], int] = {}
        for port, what, path in self._files:
            if (text := read_or_empty(path)).isdecimal():
                counts[port, what] = counts.get((port, what), 0) + int(text)
        return counts


def _find_counters() -> Iterator[tuple[str, str, str]]:
    """Only hardware has a `device`. Containers' virtual links come and go."""
    for pattern, what in _COUNTERS.items():
        for path in glob.glob(pattern, root_dir=_CLASSES):
            group, port = path.split("/")[:2]
            if (_CLASSES / group / port / "device").exists():
                yield port, what, str(_CLASSES / path)
