"""The thread that tells the agent what this process does. Whatever goes wrong here, the script must not notice.

Each message is one line of JSON. Any other line on the socket is faulthandler's. The agent sends single bytes.
"""

from __future__ import annotations

import _json
import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import faulthandler
import os
import select
import sys
import time

from .sampler import Sampler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .imports import ImportLog

_LOOK_FOR_BLAME = b"!"  # Any other byte asks for a plain look.
_DUMP_SIGNAL = _signal.SIGURG  # It is harmless to a process that has no handler.
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded, use of fork"
_KNOWN_HOOKS = ("torch.distributed.distributed_c10d", "worker._process")  # Each only calls the one before it.
_TICK_SECONDS = 0.25
_TICKS_PER_SAMPLE = 4
_EXIT_SECONDS = 1.0
_PR_SET_PTRACER = 0x59616D61
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)
_monotonic = time.monotonic
_reporter: _Reporter | None = None
_imports: ImportLog | None = None


class _Reporter:
    def __init__(self, is_helper: bool) -> None:
        """A helper, such as a data loader, speaks only when it is asked."""
        self._is_helper = is_helper
        self._pid = os.getpid()
        self._sampler = Sampler()
        self._sent_stack: object = None
        self._socket = _socket.socket(_socket.AF_UNIX)
        self._running = _thread.allocate_lock()
        try:
            self._socket.settimeout(_EXIT_SECONDS)
            self._socket.connect(os.environ["TRACKER_AGENT"])
            self._socket.settimeout(None)
            self._inode = os.fstat(self._socket.fileno()).st_ino
            self._start_thread()
        except BaseException:
            self._socket.close()
            raise
        if not faulthandler.is_enabled():  # Otherwise the user has it write to stderr, which is relayed.
            faulthandler.enable(self._socket.fileno(), all_threads=True)
        faulthandler.register(_DUMP_SIGNAL, self._socket.fileno(), all_threads=True)

    @property
    def is_running(self) -> bool:
        return self._running.locked()

    def finish(self) -> None:
        """At exit. The thread ends before the interpreter does, and the socket stays open for a crash after that."""
        if self._pid == os.getpid() and self._is_ours():
            self._socket.shutdown(_socket.SHUT_RD)
            if self._running.acquire(True, _EXIT_SECONDS):
                raised = self._sampler.raised(in_full=False)
                last = {"has_ended": True, "raised": raised, "keeps_status": _keeps_status(sys.excepthook)}
                self._send(last, _socket.MSG_DONTWAIT)
        self._socket.detach()

    def disown(self) -> None:
        """In a forked child, whose crash must not pass for its parent's."""
        if self._is_ours():
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self._socket.fileno(), inheritable=False)
        self._socket.detach()

    def _start_thread(self) -> None:
        # With the script's signals blocked, or they might be delivered here, and not wake its main thread.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - {_DUMP_SIGNAL, _signal.SIGSEGV})
        try:
            self._running.acquire()
            started = _thread.allocate_lock()
            started.acquire()
            _thread.start_new_thread(self._run, (started,))  # Unlike a Thread, `threading` does not list it.
            started.acquire(True, _EXIT_SECONDS)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _run(self, started: _thread.LockType) -> None:
        try:
            hello = {"seat": os.environ.get("TRACKER_SEAT"), "pid": self._pid, "is_helper": self._is_helper}
            try:
                self._send({**hello, "thread": _thread.get_native_id()})
            finally:
                started.release()
            self._report_forever()
        except BaseException:  # Python would print it.
            pass
        finally:
            self._running.release()

    def _report_forever(self) -> None:
        asked, ticks, sampled_at = select.poll(), 0, _monotonic()
        asked.register(self._socket, select.POLLIN)
        while True:
            is_asked = asked.poll(None if self._is_helper else 1000 * _TICK_SECONDS)
            if not self._is_ours() or not (request := self._socket.recv(4096) if is_asked else b"-"):
                return
            self._sampler.tick()
            ticks += 1
            if is_asked or ticks >= _TICKS_PER_SAMPLE or _monotonic() - sampled_at > _TICKS_PER_SAMPLE * _TICK_SECONDS:
                ticks, sampled_at = 0, _monotonic()
                sample = self._sampler.sample(with_threads=bool(is_asked), for_blame=_LOOK_FOR_BLAME in request)
                if sample["stack"] == self._sent_stack:
                    del sample["stack"]
                self._sent_stack = sample.get("stack", self._sent_stack)
                imports = _imports.report() if _imports and not self._is_helper else {}
                self._send({**sample, **imports, "is_answer": bool(is_asked)})

    def _send(self, message: dict[str, Any], flags: int = 0) -> None:
        if self._is_ours():
            self._socket.sendall(f"\n{_as_json(message)}\n".encode(), flags | _NO_SIGPIPE)

    def _is_ours(self) -> bool:
        """A script may close every descriptor, and then get this number for a file of its own."""
        try:
            return os.fstat(self._socket.fileno()).st_ino == self._inode
        except OSError:
            return False


def start(is_parked: bool) -> None:
    global _imports
    arguments = " ".join(sys.orig_argv)
    if "multiprocessing.resource_tracker" in arguments:
        return
    is_helper = "from multiprocessing." in arguments
    atexit.register(_at_exit)
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
    if (packages := os.environ.get("TRACKER_PRELOAD")) and not is_helper:
        from .imports import ImportLog

        _imports = ImportLog(packages)
    if not is_parked:
        _call_in(is_helper)


def park(descriptor: int) -> None:
    from . import parked

    assert _imports is not None
    parked.wait(descriptor, _imports)
    try:
        _call_in(is_helper=False)
    except Exception:
        pass


def _call_in(is_helper: bool) -> None:
    global _reporter
    _reporter = _Reporter(is_helper)
    if tracer := os.environ.get("TRACKER_PTRACER"):  # Yama lets only ancestors trace us, and py-spy is a sibling.
        ctypes = __import__("ctypes")
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(tracer)), 0, 0, 0)


def _at_exit() -> None:
    try:
        if _reporter:
            _reporter.finish()
    except Exception:
        pass


def _before_fork() -> None:
    """From Python 3.12, a fork warns of other threads. Where ours is the only other, that warning is hidden."""
    if sys.version_info < (3, 12):
        return
    try:
        threads = len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self/task") else 2
        is_ours = threads == 2 and _reporter is not None and _reporter.is_running
        # Not through `filterwarnings`, after which warnings that are shown once would be shown again.
        filters: Any = __import__("warnings").filters
        entry = ("ignore", __import__("re").compile(_FORK_WARNING), DeprecationWarning, None, 0)
        filters[:] = [entry] * is_ours + [other for other in filters if other != entry]
    except Exception:
        pass


def _keeps_status(hook: Any) -> bool:
    """Whether an uncaught exception is sure to end in status 1. A hook of the script's own may exit with another."""
    if hook is sys.__excepthook__:
        return True
    if getattr(hook, "__module__", "") not in _KNOWN_HOOKS:
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return any(_keeps_status(cell.cell_contents) for name, cell in cells.items() if name.endswith("_hook"))


def _after_fork() -> None:
    global _reporter
    try:
        inherited, _reporter = _reporter, None
        if inherited:
            inherited.disown()
        # Any other child may be about to exec, or to do what only a process with one thread may.
        if "/multiprocessing/" in sys._getframe(1).f_code.co_filename:
            _reporter = _Reporter(is_helper=True)
    except Exception:
        pass


def _as_json(value: Any) -> str:
    if isinstance(value, str):
        return _json.encode_basestring_ascii(value)
    if isinstance(value, dict):
        return "{" + ",".join([f"{_as_json(key)}:{_as_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return str(value).lower() if isinstance(value, int | float) else "null"
