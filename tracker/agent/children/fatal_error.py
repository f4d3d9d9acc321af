"""Finds the error that has ended a rank, in its traceback or in its last output. It only decides.

Only messages are read. A line of source that a traceback quotes, or an error that the script has printed and survived,
says nothing of why it ended.
"""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.outbox import Line

_CAUSED = "The above exception was the direct cause of the following exception:"
_MEANWHILE = "During handling of the above exception, another exception occurred:"
_LINK = re.compile(rf"^({_CAUSED}|{_MEANWHILE})$", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception))(?=: |$)")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_WHAT_NOISE = re.compile(r"^.*?what\(\): +|\[(?:PG |Rank )[^]]*\] |(?:Process group )?watchdog thread terminated.*?: ")
# What torch and Hydra print after an error's first line, and as the process exits.
_TRAILER = re.compile(
    r"\s*$|\[[WE]\d|Search for `|CUDA kernel errors |For debugging |Compile with |Last error:|nccl\w+Error: "
    r"|Set the environment variable HYDRA_"
)
# What dd, make and their like print after the error that stops them.
_TOOLS_TRAILER = re.compile(
    r"\s*$|\d+\+\d+ records (in|out)$|\d+ bytes .*copied|make(\[\d+\])?: \*\*\*|tar: (Error|Exiting)"
)
# These only repeat a name or a value of the program's, which may be any text.
_QUOTES = re.compile(r"(Key|Name|Attribute|Syntax)Error: |ValueError: (invalid literal|could not convert)")
_EXIT_SECONDS = 5.0
_MESSAGE_LINES, _MESSAGE_CHARS = 12, 2000


@dataclass(frozen=True)
class FatalError:
    text: str = ""
    """Its message, with those of the errors that it wraps or names as its cause."""
    context: str = ""
    """Those of the errors that were being handled when it came. They may have been dealt with."""
    innermost: str = ""
    """The first line of the error that it only passes on, if it does."""
    is_relayed: bool = False
    """That error came from another process, as from a DataLoader's worker."""
    signal: int = 0
    is_behind_wrapper: bool = False
    """The signal has ended the script, and its wrapper has passed that on."""
    is_exception: bool = False
    last_words: str = ""
    """What a program that has failed without an exception printed last. It need not be the reason."""


def find(report: pb.Exit, last_lines: Sequence[Line], abort_reason: str, ended_at: float) -> FatalError:
    """`ended_at` is when the script ended, by the clock of the lines."""
    # A shell turns its script's death by a signal into a status.
    number = -report.status if report.status < 0 else report.status - 128 if 128 < report.status < 160 else 0
    if report.kind == pb.KIND_EXCEPTION:
        error = of_traceback(report.cause, report.traceback)
        starts = [index for index, line in enumerate(last_lines) if line[0].endswith(_TRACEBACK)]
        if starts and report.cause.startswith("CalledProcessError"):
            return replace(error, last_words=_last_words(list(last_lines)[: starts[-1]], ended_at))
        return error
    if number == signal.SIGABRT and abort_reason:
        what = _WHAT_NOISE.sub("", abort_reason[:_MESSAGE_CHARS]).strip()
        return FatalError(what, innermost=what, signal=number)
    if report.status == 1 and (printed := _last_printed(last_lines, ended_at)):
        return FatalError(_telling(printed), innermost=_shortened(printed[0]), is_exception=True)
    last_words = "" if number else _last_words(last_lines, ended_at)
    return FatalError(signal=number, is_behind_wrapper=report.status > 0, last_words=last_words)


def of_traceback(cause: str, traceback: str) -> FatalError:
    parts = _LINK.split(traceback)
    messages, links = [_message(part) for part in parts[::2]], parts[1::2]
    first = max((index + 1 for index, link in enumerate(links) if link == _MEANWHILE), default=0)
    is_relayed = _is_relayed(traceback)
    inner = messages[first] if is_relayed or first < len(links) else []
    return FatalError(
        text=_telling([cause[:_MESSAGE_CHARS], *(line for message in messages[first:] for line in message)]),
        context=_telling([line for message in messages[:first] for line in message]),
        innermost=_shortened(inner[0]) if inner and inner[0].partition(": ")[2] not in cause else "",
        is_relayed=is_relayed,
        is_exception=True,
    )


def _telling(lines: Sequence[str]) -> str:
    return "\n".join(line for line in lines if not _QUOTES.match(line))


def _last_words(last_lines: Sequence[Line], ended_at: float) -> str:
    recent = (line[0][:_MESSAGE_CHARS] for line in reversed(last_lines) if ended_at - line[1] <= _EXIT_SECONDS)
    return next((text.strip() for text in recent if not _TOOLS_TRAILER.match(text)), "")


def _is_relayed(traceback: str) -> bool:
    return f"\nOriginal {_TRACEBACK}" in traceback or f"with the following error:\n{_TRACEBACK}" in traceback


def _message(part: str) -> list[str]:
    """What follows the last frames. A message may hold a whole traceback, and this is then the end of that."""
    lines = part.rpartition(_TRACEBACK)[2].splitlines()
    return [line[:_MESSAGE_CHARS] for line in lines if line and not line[0].isspace()][:_MESSAGE_LINES]


def _shortened(line: str) -> str:
    """Without the module of its class, as causes are given."""
    return (f"{found[1]}{line[found.end() :]}" if (found := _EXCEPTION.match(line)) else line).rstrip()


def _last_printed(last_lines: Sequence[Line], ended_at: float) -> list[str]:
    """An exception that is the last thing printed, as when no probe runs, or Hydra catches it and exits."""
    texts = [_RANK_PREFIX.sub("", line[0][:_MESSAGE_CHARS]) for line in last_lines]
    last = next((index for index in reversed(range(len(texts))) if not _TRAILER.match(texts[index])), 0)
    follows_frames = last > 0 and texts[last - 1].startswith("  ")
    if follows_frames and _EXCEPTION.match(texts[last]) and ended_at - last_lines[last][1] <= _EXIT_SECONDS:
        return texts[last:]
    return []
