"""What a member knows to be secret, and the one way by which its lines, reports and stacks lose it.

Whoever diagnoses a failure on this machine reads the text as it was. It is hidden last, on its way to the tracker.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from google.protobuf.message import Message

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import consequences, secrets
from worker._common.hiding import Hider
from worker._common.tokens import glance_at_user_token

# The fields that quote the program. The others hold names, places and numbers, which the tracker decides by.
_QUOTING = {"cause", "traceback", "text", "last_line", "stack", "more_stacks", "source", "lock_file", "clues", "line"}


class _SeatCommand(NamedTuple):
    seat: int
    command: Sequence[str]
    variables: Mapping[str, str]


class Privacy:
    """It takes no lock, since a signal handler may log. Two threads may at worst do the same work."""

    def __init__(self) -> None:
        self._tokens: frozenset[str] = frozenset()
        self._own: set[str] = set()
        self._of_seats: dict[int, set[str]] = {}
        self._unread: dict[object, _SeatCommand] = {}
        self._hiders: dict[int | None, Hider] = {}
        self._environment: object = None

    def add_tokens(self, tokens: Iterable[str]) -> None:
        self._tokens = self._tokens.union(tokens)
        self._hiders = {}

    def add_program(self, seat: int, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """One that runs in this seat. It is read once there is something to hide, so that no start waits for it."""
        self._unread[object()] = _SeatCommand(seat, command, variables)

    def hider(self, seat: int | None = None) -> Hider:
        """For one seat's lines, so that their cost does not grow with the number of seats; or for any text."""
        self._catch_up()
        hiders = self._hiders
        if seat not in hiders:
            of_seats = list(self._of_seats.values()) if seat is None else [self._of_seats.get(seat, set())]
            hiders[seat] = Hider(self._own.union(secrets.of_tokens(self._tokens), *of_seats))
        return hiders[seat]

    def hide_batch(self, batch: pb.LogBatch) -> None:
        hider, messages = self.hider(batch.child_seat), list(batch.messages)
        if (hidden := hider.lines(messages)) is not messages:
            batch.messages[:] = hidden
        if messages and len(last := hidden[-1]) > limits.LOG_BATCH_CHARS:  # It may be cut. Such a line ends its batch.
            kept, mark, note = last.rpartition("… [")
            batch.messages[-1] = hider.piece(kept, follows_cut=False, ends_in_cut=True) + mark + note
        if hider.lines(fields := list(batch.fields.values())) is not fields:
            batch.fields.update({index: hider.fields(text) for index, text in batch.fields.items()})

    def hide_report(self, report: pb.Exit) -> None:
        """What the tracker would have read from the words is settled here, before they change."""
        if report.cause and not report.consequence:
            report.consequence = consequences.of_report(report, [line.text for line in report.last_lines])
        self._hide_quotes(report)

    def hide_seen(self, seen: pb.Seen) -> None:
        for activity in seen.seats:
            if activity.raised.cause and not activity.raised.consequence:
                activity.raised.consequence = consequences.of_text(activity.raised.cause)
        self._hide_quotes(seen)

    def _hide_quotes(self, message: Message) -> None:
        for part, name, text in list(_quotes(message)):
            setattr(part, name, self.hider().excerpt(text))

    def _catch_up(self) -> None:
        # A script may set variables at any time. `_data` is compared in a microsecond, and `os.environ` in a hundred.
        if (environment := getattr(os.environ, "_data", os.environ)) != self._environment:
            seen = dict(environment)
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in seen.items()}
            self._own.update(_of_program(sys.orig_argv, variables), secrets.of_command(map(str, sys.argv)))
            self._own.update(secrets.of_tokens([glance_at_user_token()]))
            self._hiders = {}
            self._environment = seen
        for key, program in self._unread.copy().items():
            self._of_seats.setdefault(program.seat, set()).update(_of_program(program.command, program.variables))
            self._hiders = {}
            self._unread.pop(key, None)


def _of_program(command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    values = [secret for name, value in variables.items() for secret in secrets.of_variable(name, value)]
    return values + secrets.of_command(command)


def _quotes(message: Message) -> Iterator[tuple[Message, str, str]]:
    for field, value in message.ListFields():
        if isinstance(value, str):
            if field.name in _QUOTING:
                yield message, field.name, value
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            parts = [value] if isinstance(value, Message) else value
            for part in parts:
                yield from _quotes(part)
