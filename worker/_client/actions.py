"""What a session asks of whoever drives it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tracker_proto.v1 import tracker_pb2 as pb

Answer = pb.Down | Exception


@dataclass(eq=False, slots=True)
class Request:
    """A collective or a store call. The session never calls `answer`: it returns a Reply."""

    message: pb.Up
    answer: Callable[[Answer], None]
    timeout: float = math.inf


@dataclass(slots=True)
class Send:
    """On the stream that is open now."""

    data: bytes


@dataclass(slots=True)
class Reply:
    request: Request
    answer: Answer


@dataclass(slots=True)
class Dial:
    """Open a stream after this pause. Tell the session `dial_failed`, or `opening` and then what happens to it."""

    pause: float


@dataclass(slots=True)
class Say:
    text: str


@dataclass(slots=True)
class Look:
    """Answer with `Session.tell_seen`."""

    look: pb.Look


@dataclass(slots=True)
class Check:
    """For a launcher: a step of the pre-flight check. Answer with `Session.tell_checked`."""

    data: bytes


@dataclass(slots=True)
class Tell:
    """To the children in these seats of a launcher that speaks for them."""

    seats: Sequence[int]
    data: bytes
    is_result: bool = False
    """Of their collective."""
    is_alarm: bool = False
    """Their calls may have to raise."""


@dataclass(slots=True)
class Changed:
    """The session's state has changed."""


Action = Send | Reply | Dial | Say | Look | Check | Tell | Changed
