"""The thread that tells the launcher what this process does. Whatever goes wrong here, the script must not notice."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys
from time import monotonic

from . import dumps, fork_warning
from .channel import ATTACH, GLANCES, LOCALS, LOOK_FOR_BLAME, SAMPLE, Channel
from .readers.waiting import Meeting
from .sampler import READERS, Sampler, describe_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .debugger.hooks import DebugHooks
    from .readers.base import Reader, View

_LAST_WORDS = ("raised", "loop", "loaded", "training")
_TICK_SECONDS = 0.25
_TICKS_PER_SAMPLE = 4
_THREAD_SECONDS = 1.0
_PR_SET_PTRACER = 0x59616D61


class _Reporter:
    def __init__(self, readers: list[Callable[[View], Reader]], is_helper: bool) -> None:
        """A helper, such as a data loader, speaks only when it is asked, and dumps no stacks."""
        self._is_helper = is_helper
        self._pid = os.getpid()
        self._sent_stack: object = None
        self._running = _thread.allocate_lock()
        self._dumps: dumps.Dumps | None = None
        self._channel = Channel(os.environ["TRACKER_AGENT"])
        try:
            self._sampler = Sampler(readers)
            self._dumps = None if is_helper else dumps.Dumps(self._channel.descriptor)
            self._start_thread()
        except BaseException:
            self.disown()
            raise

    @property
    def is_running(self) -> bool:
        return self._running.locked()

    def finish(self) -> None:
        """The thread ends before the interpreter does. The socket stays open, for a crash after that."""
        if self._pid == os.getpid() and self._channel.is_ours:
            self._channel.stop_receiving()
            if self._running.acquire(True, _THREAD_SECONDS):
                sample = self._sampler.sample()
                self._channel.send({"has_ended": True, **{key: sample.get(key) for key in _LAST_WORDS}}, False)

    def disown(self) -> None:
        """A forked child calls this, since its crash must not pass for its parent's."""
        self._silence_dumps()
        self._channel.close()

    def _silence_dumps(self) -> None:
        if self._dumps:
            self._dumps.silence()

    def _start_thread(self) -> None:
        # With the script's signals blocked, or they might be delivered here, and not wake its main thread.
        heard = {_signal.SIGSEGV} if self._is_helper else {_signal.SIGSEGV, dumps.SIGNAL}
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - heard)
        try:
            self._running.acquire()
            started = _thread.allocate_lock()
            started.acquire()
            _thread.start_new_thread(self._run, (started,))  # Unlike a Thread, `threading` does not list it.
            started.acquire(True, _THREAD_SECONDS)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _run(self, started: _thread.LockType) -> None:
        try:
            try:
                hello = {"seat": os.environ.get("TRACKER_SEAT"), "pid": self._pid, "is_helper": self._is_helper}
                self._channel.send({**hello, "thread": _thread.get_native_id()})
            finally:
                started.release()
            self._report_forever()
            if not self._channel.is_ours:
                self._silence_dumps()
        except BaseException as error:  # Python would print it among the script's output.
            self._give_up(error)
        finally:
            self._running.release()

    def _give_up(self, error: BaseException) -> None:
        """It hangs up, so that the launcher turns to /proc and py-spy, and does not take the process for frozen."""
        try:
            self._silence_dumps()
            self._channel.send({"gave_up": describe_error(error)}, may_wait=False)
            self._channel.close()
        except BaseException:
            pass

    def _report_forever(self) -> None:
        ticks, sampled_at = 0, monotonic()
        while (request := self._next_request()) is not None:
            if _debugger and ATTACH in request:
                _quietly(_debugger.attach)
            is_urgent = self._sampler.tick()
            ticks += 1
            is_due = ticks >= _TICKS_PER_SAMPLE or monotonic() - sampled_at > _TICKS_PER_SAMPLE * _TICK_SECONDS
            if request or is_urgent or is_due:
                ticks, sampled_at = 0, monotonic()
                self._report(request)

    def _next_request(self) -> bytes | None:
        """Glances until the next tick is due. Returns None once the connection is gone."""
        due = monotonic() + _TICK_SECONDS
        while (data := self._channel.receive(None if self._is_helper else self._sampler.glance(due))) is not None:
            for rate in [byte - GLANCES for byte in data if byte >= GLANCES]:
                self._sampler.set_glances(rate)
            if (request := bytes(byte for byte in data if byte < GLANCES)) or monotonic() >= due:
                return request if self._channel.is_ours else None
        return None

    def _report(self, request: bytes) -> None:
        is_look = bool(request.strip(SAMPLE))
        sample = self._sampler.sample(
            with_threads=is_look, for_blame=LOOK_FOR_BLAME in request, with_locals=LOCALS in request
        )
        if (stack := sample.pop("stack", [])) != self._sent_stack:
            sample["stack"] = self._sent_stack = stack
        sample.update(is_answer=is_look, takes_signal=bool(self._dumps and self._dumps.takes_signal))
        self._channel.send(sample)


_reporter: _Reporter | None = None
_debugger: DebugHooks | None = None


def load(parked_on: str) -> Callable[[], None] | None:
    """Makes every import that the probe will need, and returns the function that starts it."""
    global _debugger
    arguments = " ".join(sys.orig_argv)
    if "multiprocessing.resource_tracker" in arguments:
        return None
    is_helper = "from multiprocessing." in arguments
    readers: list[Callable[[View], Reader]] = [*READERS]
    if not is_helper:
        from .readers.training import TrainingReader

        readers += [TrainingReader, Meeting]
    compiler = None
    if (packages := os.environ.get("TRACKER_PRELOAD")) and not is_helper:
        from .readers.modules import Imports
        from .warm import teardown
        from .warm.compiler import Compiler

        compiler = Compiler()
        readers.append(lambda view: Imports(view, packages, compiler))
    if os.environ.get("TRACKER_MODULES") and not is_helper:
        from .readers.modules import Modules

        readers.append(Modules)
    if os.environ.get("TRACKER_DEBUGGER"):
        from .debugger import hooks

        _debugger = hooks.DebugHooks()
    if parked_on:
        from .warm import parked
    _quietly(_let_py_spy_in)

    def start() -> None:
        if compiler and not atexit._ncallbacks():  # Handlers run in reverse, so an earlier one would come after ours.
            atexit.register(_quietly, teardown.shorten)
        atexit.register(_quietly, _at_exit)
        os.register_at_fork(before=lambda: _quietly(_before_fork), after_in_child=lambda: _quietly(_after_fork))
        if _debugger:
            _quietly(_debugger.install)
        if compiler:
            sys.meta_path.insert(0, compiler)
        if parked_on:
            assert compiler is not None
            parked.wait(int(parked_on), compiler)
        _quietly(lambda: _call_in(readers, is_helper))

    return start


def _quietly(step: Callable[[], object]) -> None:
    """Runs a step on the script's own thread. If it fails, the launcher falls back on /proc and py-spy."""
    try:
        step()
    except Exception:
        pass


def _call_in(readers: list[Callable[[View], Reader]], is_helper: bool) -> None:
    global _reporter
    _reporter = _Reporter(readers, is_helper)


def _let_py_spy_in() -> None:
    """Yama lets only ancestors trace us, and py-spy is a sibling."""
    if tracer := os.environ.get("TRACKER_PTRACER"):
        ctypes = __import__("ctypes")
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(tracer)), 0, 0, 0)


def _at_exit() -> None:
    if _reporter:
        _reporter.finish()


def _before_fork() -> None:
    fork_warning.before_fork(_reporter is not None and _reporter.is_running)


def _after_fork() -> None:
    global _reporter
    inherited, _reporter = _reporter, None
    if inherited:
        inherited.disown()
    # Any other child may be about to exec, or to do what only a process with one thread may.
    forker = sys._getframe()
    while forker.f_globals is globals() and forker.f_back:
        forker = forker.f_back
    if "/multiprocessing/" in forker.f_code.co_filename:
        _call_in([*READERS], is_helper=True)
