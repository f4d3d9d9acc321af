"""Stacks as people read them: the user's own frames in front. Ranks at the same place get the same text."""

import linecache
import os
import re
from collections.abc import Sequence

from tracker_proto import limits
from worker._common.text import cut, cut_middle, encodable
from worker._probe.waits import Frame, is_users

_USERS_FRAMES, _LIBRARY_FRAMES = 12, 8
_PLUMBING = (
    "/threading.py",
    "/contextlib.py",
    "<frozen ",
    "/worker/_c",
    "/worker/_probe/",
    "/torch/distributed/c10d_logger.py",
)
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/_pydevd_bundle/", "/worker/_probe/debugger/")
_PROCESS_WAITS = ("/torch/utils/data/", "/multiprocessing/", "/subprocess.py", "/concurrent/futures/")
_SOCKETS = ("/socket.py", "/ssl.py", "/grpc/_channel.py", "/zmq/sugar/socket.py", "/_backends/sync.py")
_TRACEBACK = "Traceback (most recent call last):"
_TRACEBACKS_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in (.*)', re.MULTILINE)


def where(stack: Sequence[Frame]) -> str:
    """Names the user's innermost line or, in a program that is installed as a package, the innermost of all."""
    if not stack:
        return ""
    file, line, function = next((frame for frame in stack if is_users(frame[0])), None) or (_telling(stack) or stack)[0]
    return encodable(cut(f"{_short(file)}:{line} in {function}", limits.CAUSE_CHARS))


def within(stack: Sequence[Frame]) -> str:
    """Names the innermost line of a library that stands between the user's code and torch."""
    beneath = beneath_users(stack)
    between = [frame for frame in _telling(beneath) if "-packages/" in frame[0] and "/torch/" not in frame[0]]
    return where(between) if len(beneath) < len(stack) and any("/torch/" in frame[0] for frame in beneath) else ""


def describe(stack: Sequence[Frame]) -> str:
    """It reads source files, and so may block."""
    own, beneath = [frame for frame in stack if is_users(frame[0])], _telling(beneath_users(stack))
    lines = []
    for file, line, function in own[:_USERS_FRAMES]:
        lines.append(f'File "{file}", line {line}, in {function}')
        if source := linecache.getline(file, line).strip() if os.path.isfile(file) else "":
            lines.append(f"  {cut(source, 200)}")
    if beneath:
        lines.append("In libraries, innermost first:")
        lines += [f"  {_short(file)}:{line} in {function}" for file, line, function in beneath[:_LIBRARY_FRAMES]]
    return encodable(cut_middle("\n".join(lines), limits.TRACEBACK_CHARS // 2))


def describe_others(titled: Sequence[tuple[str, Sequence[Frame]]]) -> str:
    """Shows each distinct stack once, beginning with those that stand in the user's own code."""
    ordered = sorted(titled, key=lambda one: next((n for n, frame in enumerate(one[1]) if is_users(frame[0])), 1000))
    texts = dict.fromkeys(f"{title}:\n  " + describe(stack).replace("\n", "\n  ") for title, stack in ordered if stack)
    return cut_middle("\n".join(texts), limits.TRACEBACK_CHARS // 2)


def is_in_debugger(stack: Sequence[Frame]) -> bool:
    """Whether it is stopped in one. A script that only runs under a debugger has those frames outside its own."""
    return any(mark in frame[0] for frame in beneath_users(stack) for mark in _DEBUGGERS)


def waits_for_processes(stack: Sequence[Frame]) -> bool:
    return any(mark in frame[0] for frame in beneath_users(stack) for mark in _PROCESS_WAITS)


def is_on_socket(stack: Sequence[Frame]) -> bool:
    return bool(stack) and stack[0][0].endswith(_SOCKETS) and not is_users(stack[0][0])


def beneath_users(stack: Sequence[Frame]) -> Sequence[Frame]:
    """The libraries' frames that the user's innermost line has called."""
    return stack[: next((depth for depth, frame in enumerate(stack) if is_users(frame[0])), len(stack))]


def own_part(stack: Sequence[Frame]) -> list[Frame]:
    """A forked process has its parent's frames outside its own."""
    starts = (depth for depth, frame in enumerate(stack) if frame[0].endswith("/multiprocessing/process.py"))
    return list(stack[: next(starts, len(stack))])


def key_of(stack: Sequence[Frame]) -> int:
    return hash(tuple(stack[len(beneath_users(stack)) :]))


def of_traceback(text: str) -> list[Frame]:
    """Of a chain of exceptions it takes the first, since the others may come from cleaning up after that."""
    frames = _TRACEBACKS_FRAME.findall(text.partition(_TRACEBACK)[2].partition(_TRACEBACK)[0])
    return [(file, int(line), function) for file, line, function in reversed(frames)]


def _telling(stack: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in stack if not any(mark in frame[0] for mark in _PLUMBING)]


def _short(file: str) -> str:
    if "-packages/" in file:
        return file.rpartition("-packages/")[2]
    if "/python3." in file:
        return file.rpartition("/python3.")[2].partition("/")[2]
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return file
