"""Records as lines of text or JSON."""

import bisect
import dataclasses
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from json.encoder import encode_basestring, encode_basestring_ascii
from string import Template
from typing import TextIO

from tracker.logs.batch import TORCHS_TAG, Batch
from tracker.logs.record import Record
from worker._common.text import inert, inert_lines

Renderer = Callable[[Iterable[Record]], str]
_COLOURS = (36, 32, 33, 35, 34, 96, 92, 93, 95, 94)
_MILLISECONDS = [f"{number:03}" for number in range(1000)]


def renderer(log_format: str, stream: TextIO) -> Renderer:
    colour = bool(stream) and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return as_json if log_format == "json" else partial(as_text, colour=colour)


def as_text(records: Iterable[Record], colour: bool = False) -> str:
    """Every line carries its own tag, so no message can forge another rank's."""
    if isinstance(records, Batch) and records.is_plain:
        return _plain_text(records, colour)
    lines: list[str] = []
    second, rank, host, role, clock, tag = -1, -1, "", "", "", ""
    for record in records:
        milliseconds = int(record.time * 1000)
        if milliseconds // 1000 != second:
            second = milliseconds // 1000
            clock = _clock(second)
        if record.rank != rank or record.host != host or record.role != role:
            rank, host, role = record.rank, record.host, record.role
            tag = _tag(rank, role, host, colour)
        if record.message.startswith(TORCHS_TAG):
            record = without_torchs_tag(record)
        if record.level == "info" and not record.fields and record.message.isprintable():
            lines.append(f"{clock}.{_MILLISECONDS[milliseconds % 1000]} {tag} {record.message}\n")
        else:
            lines += [f"{clock}.{_MILLISECONDS[milliseconds % 1000]} {tag} {line}\n" for line in body(record)]
    return "".join(lines)


class PrefixedLines:
    """Lines that start with torchrun's --log-line-prefix-template, in place of our time and tag."""

    def __init__(self, template: str, role: str) -> None:
        self._template = Template(template)
        self._role = role
        self._first_ranks = [0]

    def regroup(self, members_ranks: Iterable[range]) -> None:
        """As under torchrun, a local rank counts from its launcher's first."""
        self._first_ranks = sorted({0, *(ranks.start for ranks in members_ranks)})

    def as_text(self, records: Iterable[Record]) -> str:
        return "".join(f"{self._prefix(record)}{line}\n" for record in records for line in body(record))

    def _prefix(self, record: Record) -> str:
        firsts = self._first_ranks
        local_rank = record.rank - firsts[bisect.bisect(firsts, record.rank) - 1]
        return self._template.safe_substitute(
            role_name=inert(record.role) or self._role,
            rank=record.rank,
            local_rank=local_rank,
            hostname=inert(record.host),
        )


def without_torchs_tag(record: Record) -> Record:
    """Beside our own tag it says nothing, unless torch knows the process by another rank."""
    before, tag, rest = record.message.partition(f"{TORCHS_TAG}{record.rank}]:")
    return dataclasses.replace(record, message=rest.removeprefix(" ")) if tag and not before else record


def body(record: Record) -> list[str]:
    """The message's lines, with the level and the fields after the first."""
    first, *rest = inert_lines(record.message)
    extras = [] if record.level == "info" else [f"level={record.level}"]
    extras += [inert(f"{key}={_shown(value)}") for key, value in record.fields.items()]
    return [" ".join([first, *extras]), *rest]


def as_json(records: Iterable[Record]) -> str:
    return "".join([f"{json_line(record)}\n" for record in records])


def json_line(record: Record) -> str:
    # Built by hand, which is four times as fast as json.dumps. Readable text stays readable, for grep.
    message = (encode_basestring if record.message.isprintable() else encode_basestring_ascii)(record.message)
    fields = json.dumps(record.fields, default=repr, skipkeys=True) if record.fields else "{}"
    stream = f', "stream": "{record.stream}"' if record.stream else ""
    role = f', "role": {encode_basestring_ascii(record.role)}' if record.role else ""
    return (
        f'{{"time": {record.time:.6f}, "rank": {record.rank}, "host": {encode_basestring_ascii(record.host)}, '
        f'"level": "{record.level}", "seq": {record.seq}, "message": {message}, "fields": {fields}{stream}{role}}}'
    )


def _plain_text(batch: Batch, colour: bool) -> str:
    """The lines that a rank has logged within a millisecond start alike."""
    parts: list[str] = []
    for rank, _, indexes, *_ in batch.runs:
        start, tag = indexes.start, _tag(rank, batch.role, batch.host, colour)
        for milliseconds, lines in _lines_by_millisecond(batch.times[start : indexes.stop]):
            head = f"{_clock(milliseconds // 1000)}.{_MILLISECONDS[milliseconds % 1000]} {tag} "
            parts += head, f"\n{head}".join(batch.messages[start : start + lines]), "\n"
            start += lines
    return "".join(parts)


def _lines_by_millisecond(times: list[float]) -> list[tuple[int, int]]:
    if times[0] == times[-1] and times.count(times[0]) == len(times):  # As for lines that were read at once.
        return [(int(times[0] * 1000), len(times))]
    return [(at, len(list(alike))) for at, alike in itertools.groupby([int(at * 1000) for at in times])]


@lru_cache(maxsize=16)
def _clock(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


@lru_cache(maxsize=4096)
def _tag(rank: int, role: str, host: str, colour: bool) -> str:
    tag = f"[rank {rank} ({inert(role)}) {inert(host)}]" if role else f"[rank {rank} {inert(host)}]"
    return f"\x1b[{_COLOURS[rank % len(_COLOURS)]}m{tag}\x1b[0m" if colour else tag


def _shown(value: object) -> str:
    is_word = isinstance(value, str) and value.split() == [value]
    return str(value) if is_word else json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True)
