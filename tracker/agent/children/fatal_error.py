"""Finds the error that has ended a rank, in its traceback or in its last output. It only decides.

Only messages are read. A line of source that a traceback quotes, or an error that the script has printed and survived,
says nothing of why it ended.
"""

import itertools
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracker.agent.children.postmortem import NativeErrors
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.outbox import Line
from worker._common.text import cut
from worker._common.tracebacks import KernelAssertion

_CAUSED = "The above exception was the direct cause of the following exception:"
_MEANWHILE = "During handling of the above exception, another exception occurred:"
_LINK = re.compile(rf"^({_CAUSED}|{_MEANWHILE})$", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception))(?=: |$)")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_WHAT_NOISE = re.compile(r"^.*?what\(\): +|\[(?:PG |Rank )[^]]*\] |(?:Process group )?watchdog thread terminated.*?: ")
# What torch and Hydra print after an error's first line, and as the process exits.
_TRAILER = re.compile(
    r"\s*$|\[[WE]\d|Search for `|CUDA kernel errors |For debugging |Compile with |nccl[A-Z]\w+: "
    r"|GPU device may be out of range|Set the environment variable HYDRA_"
)
_NCCLS_REASON = "Last error:"
_STACK = re.compile(r"(?i)\(most recent call|^\s*(\S+ )?(stack ?|back)trace:|^\s*(frame )?#\d+|^Fatal Python error")
_LABELLED = re.compile(r"[A-Z][^:.`]{2,80}: \S")
_REASON_CHARS = 300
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
    heads: tuple[str, ...] = ()
    """The first line of each error of `text` that was raised on this machine, and is not only quoted by another."""
    reason: str = ""
    """The part of a message of several lines that says why."""
    assertion: KernelAssertion | None = None
    """One that has failed on its GPU before."""
    signal: int = 0
    is_behind_wrapper: bool = False
    """The signal has ended the script, and its wrapper has passed that on."""
    is_exception: bool = False
    last_words: str = ""
    """What a program that has failed without an exception printed last. It need not be the reason."""

    @property
    def has_nccls_reason(self) -> bool:
        return self.reason.startswith(_NCCLS_REASON)


def find(report: pb.Exit, last_lines: Sequence[Line], native: NativeErrors, ended_at: float) -> FatalError:
    """`ended_at` is when the script ended, by the clock of the lines."""
    # A shell turns its script's death by a signal into a status.
    number = -report.status if report.status < 0 else report.status - 128 if 128 < report.status < 160 else 0
    if report.kind == pb.KIND_EXCEPTION:
        error = of_traceback(report.cause, report.traceback, native)
        starts = [index for index, line in enumerate(last_lines) if line[0].endswith(_TRACEBACK)]
        if starts and report.cause.startswith("CalledProcessError"):
            return replace(error, last_words=_last_words(list(last_lines)[: starts[-1]], ended_at))
        return error
    if number == signal.SIGABRT and native.abort:
        said = [_WHAT_NOISE.sub("", line[:_MESSAGE_CHARS]).strip() for line in native.abort]
        # Nothing marks the message's end, so only a part that is announced is known to belong to it.
        error = _of_message(said if _NCCLS_REASON in said else said[:1], innermost=said[0])
    elif report.status == 1 and (printed := _last_printed(last_lines, ended_at)):
        error = replace(_of_message(printed, innermost=_shortened(printed[0])), is_exception=True)
    else:
        last_words = "" if number else _last_words(last_lines, ended_at)
        error = FatalError(is_behind_wrapper=report.status > 0, last_words=last_words)
    return replace(error, signal=number, assertion=native.assertion)


def of_traceback(cause: str, traceback: str, native: NativeErrors) -> FatalError:
    parts = _LINK.split(traceback)
    links, is_relayed = parts[1::2], _is_relayed(traceback)
    messages = [_message(part, is_relayed) for part in parts[::2]]
    first = max((index + 1 for index, link in enumerate(links) if link == _MEANWHILE), default=0)
    inner = messages[first] if is_relayed or first < len(links) else []
    innermost = _shortened(inner[0]) if inner and inner[0].partition(": ")[2] not in cause else ""
    return FatalError(
        text=_telling([cause[:_MESSAGE_CHARS], *(line for message in messages[first:] for line in message)]),
        context=_telling([line for message in messages[:first] for line in message]),
        innermost=innermost,
        is_relayed=is_relayed,
        heads=(cause, *(_shortened(message[0]) for message in messages[first:] if message)),
        reason=_reason(inner if innermost else messages[-1]),
        assertion=native.assertion,
        is_exception=True,
    )


def _of_message(lines: Sequence[str], innermost: str) -> FatalError:
    reason = _reason(lines)
    return FatalError(_telling([lines[0], reason]), innermost=innermost, heads=(innermost,), reason=reason)


def _reason(message: Sequence[str]) -> str:
    """What a message says after its first line. Of a long one, that is the part which holds this failure's facts.

    A line that ends in a colon introduces them, or a label stands before them. The rest is usually general advice.
    """
    own = itertools.takewhile(lambda line: not _STACK.search(line), message[1:])
    rest = [" ".join(line.split()) for line in own if not _TRAILER.match(line)]
    if rest[-1:] == [_NCCLS_REASON]:  # NCCL has had none.
        rest.pop()
    if _NCCLS_REASON in rest:
        return cut(" ".join(rest[rest.index(_NCCLS_REASON) :][:2]), _REASON_CHARS)
    if len(whole := " ".join(rest)) <= _REASON_CHARS or message[0].rstrip().endswith(":"):
        return cut(whole, _REASON_CHARS)
    introduced = (f"{line} {following}" for line, following in itertools.pairwise(rest) if line.endswith(":"))
    facts = next(itertools.chain(filter(_LABELLED.match, rest), introduced), "")
    ends_first_line = [cut(rest[0], _REASON_CHARS // 2)] if rest[0][0].islower() and rest[0] not in facts else []
    return cut(" ".join([*ends_first_line, facts]) if facts else whole, _REASON_CHARS)


def _telling(lines: Sequence[str]) -> str:
    return "\n".join(line for line in lines if not _QUOTES.match(line))


def _last_words(last_lines: Sequence[Line], ended_at: float) -> str:
    recent = (line[0][:_MESSAGE_CHARS] for line in reversed(last_lines) if ended_at - line[1] <= _EXIT_SECONDS)
    return next((text.strip() for text in recent if not _TOOLS_TRAILER.match(text)), "")


def _is_relayed(traceback: str) -> bool:
    return f"\nOriginal {_TRACEBACK}" in traceback or f"with the following error:\n{_TRACEBACK}" in traceback


def _message(part: str, is_relayed: bool) -> list[str]:
    """What follows the frames. A message may hold a whole traceback, whose error counts only if it is a helper's."""
    below = part.rpartition(_TRACEBACK)[2] if is_relayed else part.split(_TRACEBACK, 1)[-1]
    lines = itertools.dropwhile(lambda line: not line or line[0].isspace(), below.splitlines())
    is_quoting = _TRACEBACK in below  # Its frames are lines of source too.
    kept = (line for line in lines if line.strip() and not (is_quoting and line[0].isspace()))
    return [line[:_MESSAGE_CHARS] for line in itertools.islice(kept, _MESSAGE_LINES)]


def _shortened(line: str) -> str:
    """Without the module of its class, as causes are given."""
    return (f"{found[1]}{line[found.end() :]}" if (found := _EXCEPTION.match(line)) else line).rstrip()


def _last_printed(last_lines: Sequence[Line], ended_at: float) -> list[str]:
    """An exception that is the last thing printed, as when no probe runs, or Hydra catches it and exits."""
    texts = [_RANK_PREFIX.sub("", line[0][:_MESSAGE_CHARS]) for line in last_lines]
    frames_end = max((index for index, text in enumerate(texts) if text.startswith("  ")), default=len(texts))
    head, *rest = texts[frames_end + 1 :] or [""]
    if not _EXCEPTION.match(head) or ended_at - last_lines[frames_end + 1][1] > _EXIT_SECONDS:
        return []
    # Any other line may as well be the script's, which has then survived the error.
    later = [text for before, text in itertools.pairwise([head, *rest]) if _NCCLS_REASON not in (before, text)]
    return [head, *rest] if all(map(_TRAILER.match, later)) else []
