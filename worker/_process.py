"""This process's workers, and what becomes of them when it raises, exits or forks."""

import atexit
import os
import sys
import threading
from types import FrameType, TracebackType
from typing import Protocol

from worker._client.link import Link
from worker._common import console
from worker._probe.script import uncaught


class GroupLike(Protocol):
    """What this module needs of a Group."""

    _link: Link
    _unusable: str

    def _leave(self, error: BaseException | None, *, hurried: bool = False, wait_for_lines: bool = False) -> None: ...

    def _report(self, error: BaseException | None) -> None: ...

    def _disown(self) -> None: ...


groups: dict[GroupLike, threading.Thread] = {}
"""In order of joining. It may still hold some that have left."""
first_worker = threading.Lock()
"""Held while the worker that uses the launcher's task id is joining."""
_mine = threading.local()
_lock = threading.RLock()
_inherited: list[GroupLike] = []  # Kept, because collecting a parent's gRPC objects in a forked child can hang.
_hooked_pid = 0
_CHILDS_START = ("multiprocessing.process", "_bootstrap")


def thread_group() -> GroupLike | None:
    group: GroupLike | None = getattr(_mine, "group", None)
    return group if group and not group._unusable else None


def current() -> GroupLike | None:
    """The calling thread's group, else the process's latest."""
    return thread_group() or next((group for group in reversed(list(groups)) if not group._unusable), None)


def adopt(group: GroupLike) -> None:
    with _lock:
        for earlier in [earlier for earlier in groups if earlier._unusable and earlier._link.closed.is_set]:
            del groups[earlier]
        groups[group], _mine.group = threading.current_thread(), group
        _install_hooks()


def finish_leaving(before: GroupLike) -> None:
    """Waits for the lines that this thread's groups of earlier generations are still sending."""
    for group, thread in list(groups.items()):
        if group is not before and group._unusable and thread is groups.get(before):
            group._link.leave(wait_for_lines=True)


def _report_all(error: BaseException | None) -> None:
    for group in list(groups):
        group._report(error)


def _leave_all(error: BaseException | None) -> None:
    _report_all(error)
    for group in list(groups):
        group._leave(error, wait_for_lines=True)
    console.drain(wait_for_lines=True)


def _install_hooks() -> None:
    global _hooked_pid
    if not _hooked_pid:
        _hook_exceptions()
        os.register_at_fork(after_in_child=_after_fork)
    if _hooked_pid != os.getpid():
        _hooked_pid = os.getpid()
        _hook_exit()


def _hook_exceptions() -> None:
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    def on_main(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # At a prompt an exception ends nothing, and neither does one that Cython only prints.
        is_survived = error is getattr(sys, "last_value", None) and uncaught(threading.get_ident()) is None
        if hasattr(sys, "ps1") or is_survived:
            main_hook(kind, error, trace)
            return
        _report_all(error)  # First, because printing the traceback can block.
        console.drain()
        main_hook(kind, error, trace)
        _leave_all(error)

    def on_thread(info: "threading.ExceptHookArgs") -> None:
        if group := thread_group():
            group._report(info.exc_value)
        thread_hook(info)
        if group:
            group._leave(info.exc_value)

    sys.excepthook, threading.excepthook = on_main, on_thread


def _hook_exit() -> None:
    start = _multiprocessing_frame()

    def at_exit() -> None:
        # A multiprocessing child calls no excepthook. Before Python 3.12.4 its exception is still in flight here;
        # from then on only its exit code is left. Otherwise, a hook that replaced ours leaves `last_value` behind.
        if start:
            _leave_all(sys.exc_info()[1] or SystemExit(start.f_locals.get("exitcode")))
        else:
            _leave_all(uncaught(threading.get_ident()))

    atexit.register(at_exit)
    if start:  # Such a child may skip atexit.
        sys.modules["multiprocessing.util"].Finalize(None, at_exit, exitpriority=0)


def _multiprocessing_frame() -> FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _CHILDS_START:
        frame = frame.f_back
    return frame


def _after_fork() -> None:
    global _lock, first_worker
    _lock, first_worker = threading.RLock(), threading.Lock()
    for group in groups:
        group._disown()
    _inherited.extend(groups)
    groups.clear()
