"""Each rank's last lines in one generation, for the report of its failure."""

from collections.abc import Sequence

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb


class LastLines:
    """A rank has up to two senders: its own process, and the launcher that reads its output. They share a clock."""

    def __init__(self) -> None:
        self._relayed: dict[int, dict[str, list[tuple[float, str]]]] = {}
        self._reported: dict[int, dict[str, list[tuple[float, str]]]] = {}

    def add_relayed(self, rank: int, sender: str, lines: Sequence[pb.Line]) -> None:
        kept = self._relayed.setdefault(rank, {}).setdefault(sender, [])
        kept += [(line.time, line.text) for line in lines]
        del kept[: -limits.LAST_LINES]

    def add_reported(self, rank: int, sender: str, lines: Sequence[pb.Line]) -> None:
        """These came with the failure itself, ahead of any backlog, so they replace that sender's relayed ones."""
        if lines:
            self._reported.setdefault(rank, {})[sender] = [(line.time, line.text) for line in lines]

    def of(self, rank: int) -> list[str]:
        by_sender = self._relayed.get(rank, {}) | self._reported.get(rank, {})
        merged = sorted((line for lines in by_sender.values() for line in lines), key=lambda line: line[0])
        return [text for _, text in merged[-limits.LAST_LINES :]]
