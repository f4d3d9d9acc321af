"""The latest lines of the log, from where a page has left off."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiohttp import web

from tracker.logs import render
from tracker.logs.batch import RecentLines
from tracker.logs.record import Record
from worker._common.text import count, cut, inert

_TAIL_RECORDS = 1000
_TAIL_CHARS = 2000
_MOST_SPANS = 256
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class LogPosition(NamedTuple):
    after: int
    picked_after: int
    """Where the reader is among the lines of the wanted ranks. It may have begun elsewhere for those."""
    wanted: Sequence[range]

    def at(self, line: int) -> "LogPosition":
        return LogPosition(line, line, self.wanted)


def position_of(request: web.Request) -> LogPosition:
    words = request.query.get("ranks", "").replace(",", " ").split()
    spans = [span for word in words[:_MOST_SPANS] if (span := _SPAN.fullmatch(word))]
    after = request.query.get("after", "0")
    picked = request.query.get("picked", after)
    if len(spans) < len(words) or not all(re.fullmatch("[0-9]{1,18}", text) for text in (after, picked)):
        raise web.HTTPBadRequest(text="Give ranks as numbers or ranges, as in 0-7, 12")
    ends = [sorted([int(span[1]), int(span[2] or span[1])]) for span in spans]
    return LogPosition(int(after), int(picked), [range(first, last + 1) for first, last in ends])


def since(history: RecentLines, position: LogPosition) -> dict[str, Any]:
    """`lines` are those of all ranks, and `picked` those of the wanted ones."""
    after, picked_after, wanted = position
    start = min(after, picked_after) if wanted else after
    records, end = history.since(start)
    held_from = end - len(records)
    unpicked = records[max(picked_after - held_from, 0) :] if wanted else []
    picked = [one for one in unpicked if any(one.rank in span for span in wanted)]
    return {
        "lines": _lines(records[max(after - held_from, 0) :], max(held_from - after, 0)),
        "picked": _lines(picked, 0),
        "end": end,
    }


def _lines(records: Sequence[Record], forgotten: int) -> list[list[object]]:
    skipped = forgotten + max(len(records) - _TAIL_RECORDS, 0)
    note: list[object] = [0, None, "", "", f"{count(skipped, 'line')} skipped here; see `tracker logs`"]
    rows = [_row(render.without_torchs_tag(record)) for record in records[-_TAIL_RECORDS:]]
    return [note, *rows] if skipped else rows


def _row(record: Record) -> list[object]:
    place = f"({record.role}) {record.host}" if record.role else record.host
    return [record.time, record.rank, inert(place), record.level, cut("\n".join(render.body(record)), _TAIL_CHARS)]
