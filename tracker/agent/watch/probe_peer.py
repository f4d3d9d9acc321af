"""One Python process whose probe has called in."""

import contextlib
import math
import os
import re
import signal
from collections.abc import Callable
from typing import Any

from tracker.agent.system.clock import Clock
from tracker.agent.watch.probe_socket import ProbeConnection
from tracker.core.progress.count import Reading
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.debug_pb2 import Scope
from worker._probe.channel import GLANCES, LOCALS, LOOK, LOOK_FOR_BLAME, SAMPLE
from worker._probe.waits import Frame
from worker._watch import scopes
from worker._watch.samples import Sample, describe_stopped, read_raised

_MOST_IMPORTS = 100_000
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}) in (.*)')
_THREAD = re.compile(r"^(?=(?:Current t|T)hread 0x)", re.MULTILINE)
_FATAL = "Fatal Python error"
_OUR_OWN = re.compile(r"/worker/_probe/|/worker/_common/threads\.py")


class ProbePeer:
    def __init__(
        self,
        connection: ProbeConnection,
        hello: dict[str, Any],
        clock: Clock,
        on_news: Callable[["ProbePeer", bool], None],
    ) -> None:
        """`on_news` is also told whether a routine sample has come."""
        self.connection = connection
        self.pid = connection.pid or int(hello["pid"])
        self.is_helper = bool(hello["is_helper"])
        self.sample = Sample.unknown(clock.now())
        self.heard_at = -math.inf
        self.loop: Reading | None = None
        """The step of a framework's own loop."""
        self.training: dict[str, Any] = {}
        """The latest that it has said of its training, and of its rendezvous."""
        self.has_answered = False
        self.scopes: list[Scope] | None = None
        """The answer to `ask_for_locals`."""
        self.is_exiting = False
        """The main script has ended. The process may still join threads, run exit handlers or tear down."""
        self.has_ended = False
        """Its probe will say no more: it has run its last exit handler, or has hung up."""
        self.uncaught: pb.Raised | None = None
        """The exception that has ended the script. It is the cause only if the process then exits with a failure."""
        self.spoke_at = -math.inf
        """When it sent its last message, by `Clock.real`. That may be well before we read it."""
        self.imports: list[str] = []
        """The modules that it has loaded of the packages to preload. This and the next three need --warm."""
        self.compiler_met: dict[str, str] = {}
        """What surrounded its import of torch's compiler. Only probes look inside."""
        self.arguments: list[str] = []
        self.has_settled = False
        """It has imported nothing since its last sample."""
        # In a pid namespace of its own, its thread's number means nothing here.
        self._thread = int(hello["thread"]) if connection.pid == hello["pid"] else 0
        self._clock = clock
        self._on_news = on_news
        self._takes_signal = True
        self._text = ""

    @property
    def crash(self) -> str:
        """What faulthandler wrote as the process died."""
        _, fatal, rest = self._text.partition(_FATAL)
        blocks = _THREAD.split(fatal + rest.partition("Extension modules:")[0])
        current = [block for block in blocks[1:] if block.startswith("Current")]
        others = [block for block in blocks[1:] if not (block.startswith("Current") or _OUR_OWN.search(block))]
        return "".join([blocks[0], *current, *others]).strip()

    @property
    def dumped_stack(self) -> list[Frame]:
        """The main thread's stack, which faulthandler writes last."""
        return [(file, int(line), name) for file, line, name in _FRAME.findall(_THREAD.split(self._text)[-1])]

    def ask(self, for_blame: bool) -> None:
        self.has_answered = False
        self.connection.send(LOOK_FOR_BLAME if for_blame else LOOK)

    def ask_for_locals(self) -> None:
        self.scopes = None
        self.connection.send(LOCALS)

    def ask_for_sample(self) -> None:
        """A helper speaks only when it is asked."""
        self.connection.send(SAMPLE)

    def set_glances(self, per_second: int) -> None:
        self.connection.send(bytes([GLANCES + per_second]))

    def ask_by_signal(self) -> None:
        """Asks a probe that cannot answer. The signal goes to its thread, and so interrupts no call of the script's."""
        may_ask = self._takes_signal and self._thread > 0 and self.connection.is_open
        if may_ask and os.path.exists(f"/proc/{self.pid}/task/{self._thread}"):
            self._text = ""
            with contextlib.suppress(OSError):
                os.kill(self._thread, signal.SIGURG)

    def hear(self, message: dict[str, Any]) -> None:
        if "gave_up" in message:
            self.connection.say_once(describe_stopped("a process altogether", message["gave_up"]))
            return
        self.loop = _read_loop(message.get("loop") or {}) or self.loop
        told = {key: message[key] for key in ("training", "meeting") if message.get(key)}
        self.training = self.training | told if message.get("has_ended") else told
        if message.get("has_ended"):
            self.sample.raised, self.sample.is_leaving, self.sample.wait = read_raised(message["raised"]), True, None
            self.sample.stack, self.sample.caller = [], []  # They are of some moment before the script's end.
            self.is_exiting = self.has_ended = self.has_answered = True
        else:
            self._hear_sample(message)
        self.spoke_at = self._clock.real() - message.get("unread_for", 0)
        if self.sample.raised and self.sample.raised.is_uncaught:
            self.uncaught = self.sample.raised
        self._on_news(self, not (self.has_ended or message["is_answer"]))

    def _hear_sample(self, message: dict[str, Any]) -> None:
        self.has_answered |= bool(message["is_answer"])
        self.heard_at = self._clock.now()
        self.sample = Sample.read(message, self.sample.stack, self.heard_at)
        self.is_exiting |= bool(message.get("is_exiting"))
        self._takes_signal = bool(message.get("takes_signal"))
        for subject, error in message.get("stopped", {}).items():
            self.connection.say_once(describe_stopped(subject, error))
        if "locals" in message:
            self.scopes = scopes.read(message["locals"])
        if "imports" in message:
            self._hear_imports(message)

    def _hear_imports(self, message: dict[str, Any]) -> None:
        new = message["imports"][: _MOST_IMPORTS - len(self.imports)]
        self.imports += map(str, new)
        if met := message.get("compiler_met"):
            self.compiler_met = {str(name): str(digest) for name, digest in met.items()}
        self.arguments = [*map(str, message["arguments"])]
        self.has_settled = not new and not any("importlib._bootstrap" in file for file, _, _ in self.sample.stack)

    def hear_text(self, line: str) -> None:
        if line.startswith(_FATAL):
            self._text = ""
        self._text = f"{self._text}{line}\n"[: limits.TRACEBACK_CHARS]

    def hung_up(self) -> None:
        self.has_ended = self.has_answered = True
        self._on_news(self, False)


def _read_loop(loop: dict[str, Any]) -> Reading | None:
    """A loop is at step 0 before it has loaded its checkpoint, so that says nothing."""
    known = {key: value for key, value in loop.items() if type(value) is int and 0 <= value <= limits.LARGEST_STEP}
    if not known.get("step"):
        return None
    losses = str(loop.get("losses", ""))
    return Reading(known["step"], known.get("total", 0), known.get("epoch"), known.get("epochs", 0), True, losses)
