"""Lines on the console that start with torchrun's --log-line-prefix-template, in place of our time and tag."""

import bisect
from collections.abc import Iterable
from string import Template

from tracker.logs import render
from tracker.logs.record import Record
from worker._common.text import inert


class PrefixedLines:
    def __init__(self, template: str, role: str) -> None:
        self._template = Template(template)
        self._role = role
        self._first_ranks = [0]

    def regroup(self, members_ranks: Iterable[range]) -> None:
        """As under torchrun, a local rank counts from its launcher's first."""
        self._first_ranks = sorted({0, *(ranks.start for ranks in members_ranks)})

    def as_text(self, records: Iterable[Record]) -> str:
        return "".join(f"{self._prefix(record)}{line}\n" for record in records for line in render.body(record))

    def _prefix(self, record: Record) -> str:
        firsts = self._first_ranks
        local_rank = record.rank - firsts[bisect.bisect(firsts, record.rank) - 1]
        return self._template.safe_substitute(
            role_name=inert(record.role) or self._role,
            rank=record.rank,
            local_rank=local_rank,
            hostname=inert(record.host),
        )
